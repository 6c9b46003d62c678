"""Text from users, made fit for listings and tables."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """The text on one line, with Python's escapes for characters that cannot be seen."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """The lines of a table with aligned columns."""
    cells = [header, *[[printable(str(cell)) for cell in row] for row in rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
