"""Plain-text layout."""

from collections.abc import Iterator

from ._core import format_size


def printable(text: object, longest: int = 300) -> str:
    """One line that a terminal shows as it is: control characters become their escapes."""
    whole = str(text)
    shown = "".join(
        letter if letter.isprintable() else ascii(letter)[1:-1] for letter in whole[: longest + 1]
    )
    return shown if len(shown) <= longest else shown[: longest - 3] + "..."


def size_or_na(size_bytes: float | None) -> str:
    return "N/A" if size_bytes is None else format_size(int(size_bytes))


def table(rows: list[list[str]], alignments: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
