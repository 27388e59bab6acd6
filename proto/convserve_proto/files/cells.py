"""Escapes text in a CSV file, so that a spreadsheet does not read it as a formula."""

import re

# This also matches text that is already escaped, so that `from_cell` can always undo `to_cell`.
_FORMULA = re.compile(r"'*(\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r\n])")


def to_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def as_titles(row: list[str]) -> list[str]:
    """Returns a header's cells in lower case, with only their letters."""
    return [re.sub("[^a-z]", "", cell.lower()) for cell in row]
