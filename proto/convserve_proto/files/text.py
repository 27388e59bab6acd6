"""Text files of labels."""

from itertools import pairwise
from pathlib import Path

from convserve_proto.files.errors import DatasetError

_MAX_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_BYTES:
        raise DatasetError(f"{path} is over {_MAX_BYTES >> 20} MiB. Is it a file of labels?")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def lines_of(text: str, path: Path) -> list[str]:
    """Drops blank lines at either end. One in between is an error, as it could shift the labels."""
    lines = [line.strip() for line in text.split("\n")]
    filled = [n for n, line in enumerate(lines) if line]
    for n, following in pairwise(filled):
        if following != n + 1:
            raise DatasetError(f"Line {n + 2} of {path} is blank. Put one label on each line.")
    return [lines[n] for n in filled]
