"""Text in a CSV file, which a spreadsheet must not take for a formula."""

import re

# An apostrophe in front of such text gets one too, so that `from_cell` can always undo it.
_FORMULA = re.compile(r"'*(\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r\n])")


def to_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def as_titles(row: list[str]) -> list[str]:
    """A header's cells, without case or punctuation."""
    return [re.sub("[^a-z]", "", cell.lower()) for cell in row]
