"""Folders of images and files of labels, read in one way by export, classify and bench."""

import os
from itertools import pairwise
from pathlib import Path

# HEIC can't be decoded, but is listed so that such a photo gets an error instead of being skipped.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"}
    | {".tif", ".tiff", ".webp"}
)
_MAX_LABEL_BYTES = 64 * 2**20


class DatasetError(ValueError):
    """A folder of images or a file of labels can't be used. The message says why."""


def find_images(folder: Path) -> list[Path]:
    """The images in a folder and its subfolders, sorted by path. Hidden entries are left out.

    Raises DatasetError if there are none, and OSError for a folder that can't be read.
    """
    found: list[Path] = []
    visited = set()

    def visit(directory: Path) -> None:
        visited.add(directory.resolve())  # A link may lead back to a folder above it.
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            path = directory / entry.name
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                if path.suffix.lower() in SUFFIXES:
                    found.append(path)
            elif path.resolve() not in visited:
                visit(path)

    visit(folder)
    if not found:
        raise DatasetError(
            f"{folder} holds no files with an image's suffix, such as .jpg or .png. Check the path."
        )
    return found


def labelled_images(folder: Path) -> list[tuple[Path, str | None]]:
    """A folder's images, each with its line of the folder's labels.txt if there is one."""
    paths, file = find_images(folder), folder / "labels.txt"
    if not file.exists():
        return [(path, None) for path in paths]
    labels = read_labels(file)
    if len(labels) != len(paths):
        raise DatasetError(
            f"{file} has {len(labels)} labels for {len(paths)} images. It needs one line for each "
            "image, in the order of their sorted paths."
        )
    return list(zip(paths, labels, strict=True))


def read_labels(path: Path) -> list[str]:
    """Blank lines at either end are dropped. One in between could shift labels, and is refused."""
    if path.stat().st_size > _MAX_LABEL_BYTES:
        raise DatasetError(f"{path} is over {_MAX_LABEL_BYTES >> 20} MiB. Is it a file of labels?")
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    filled = [n for n, line in enumerate(lines) if line]
    for n, following in pairwise(filled):
        if following != n + 1:
            raise DatasetError(f"Line {n + 2} of {path} is blank. Put one label on each line.")
    return [lines[n] for n in filled]
