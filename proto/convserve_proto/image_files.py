"""Which files of a folder count as images, wherever convserve is given one."""

import os
from pathlib import Path

# HEIC can't be decoded, but is listed so that such a photo gets an error instead of being skipped.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"}
    | {".tif", ".tiff", ".webp"}
)


def find_images(folder: Path) -> list[Path]:
    """The images in a folder and its subfolders, sorted by path. Hidden entries are left out.

    Raises OSError for a folder that can't be read.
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
    return found
