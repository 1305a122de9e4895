"""Values that the shell has split at their spaces, as in `--budget 8 GiB` or `-g RTX 4090`."""

from contextlib import suppress
from itertools import takewhile

from .. import _core

_MOST_WORDS = 10


def join_values(words: list[str], ends_in_command: bool) -> list[str]:
    """Makes one word of each value. The first word is the subcommand's name.

    With `ends_in_command`, the first word that belongs to no option begins the user's own command.
    """
    joined, rest = words[:1], words[1:]
    while rest and (rest[0].startswith("-") or not ends_in_command):
        word = rest.pop(0)
        if not word.startswith("-"):
            joined.append(word)
            continue
        option, equals, value = word.partition("=")
        following = takewhile(lambda later: not later.startswith("-"), rest[:_MOST_WORDS])
        parts = [value, *following] if equals else [*following]
        if not parts:
            joined.append(word)
            continue
        count = _count_words(option, parts)
        value = " ".join(parts[:count])
        joined += [f"{option}={value}"] if equals else [option, value]
        del rest[: count - bool(equals)]
    return joined + rest


def _count_words(option: str, parts: list[str]) -> int:
    count = 1
    if option in ("-g", "--gpu"):
        count += len(
            [*takewhile(lambda part: part.isascii() and _core.is_part_of_gpu_name(part), parts[1:])]
        )
    # A bare number after a value is another argument, so a value ends in a unit.
    quantities = (
        length
        for length in range(2, len(parts) + 1)
        if not parts[length - 1][-1:].isdigit() and _is_quantity(" ".join(parts[:length]))
    )
    return max([count, *quantities])


def _is_quantity(text: str) -> bool:
    if not text.isascii():
        return False
    with suppress(_core.Error):
        _core.parse_budget(text, "", lambda: 0)
        return True
    with suppress(_core.Error):
        _core.parse_seconds(text, "")
        return True
    return False
