"""The demo's training text."""

import re
from collections import Counter
from pathlib import Path

from .._core import InvalidInput

VOCABULARY = 8192
WINDOW = 128
_MOST_CHARACTERS = 8 << 20


def read_words(path: Path | None) -> list[int]:
    """The start of the text, as ranks of words by frequency. Rare words share the last rank."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics.values())
    else:
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(_MOST_CHARACTERS)
        except OSError as error:
            raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise InvalidInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    if len(words) <= WINDOW:
        raise InvalidInput(f"{path} has {len(words)} words, and the demo needs over {WINDOW}.")
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(VOCABULARY))}
    return [ranks.get(word, VOCABULARY - 1) for word in words]
