"""Reading text files that hold one label on each line."""

from itertools import pairwise
from pathlib import Path

from convserve_models.errors import ModelError


def read_labels(path: Path) -> list[str]:
    """Blank lines at either end are dropped. One in between could shift labels, and is refused."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    filled = [n for n, line in enumerate(lines) if line]
    for n, following in pairwise(filled):
        if following != n + 1:
            raise ModelError(f"Line {n + 2} of {path} is blank. Put one label on each line.")
    return [lines[n] for n in filled]
