"""Finds the images in a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from convserve_proto.files.errors import DatasetError

_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".png", ".tif", ".tiff", ".webp"),
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def find_images(folder: Path, on_skip: Callable[[str], object] = lambda path: None) -> list[str]:
    """The images in a folder and its subfolders, sorted by the code points of their paths.

    Hidden entries are ignored, and `on_skip` is called for each other file that is not an image.
    Raises DatasetError if there are no images, and OSError if a folder can't be read. The paths are
    strings, which take a third of the memory of a Path.
    """
    visited = set()

    def visit(prefix: str) -> Iterator[str]:
        visited.add(os.path.realpath(prefix))  # A link may lead back to a folder above it.
        with os.scandir(prefix or ".") as entries:
            # The slash makes a folder sort like the paths in it, so day-2/ comes before day/.
            paths = [prefix + e.name + "/" * e.is_dir() for e in entries if e.name[0] != "."]
        for path in sorted(paths):
            if is_image_name(path):
                yield path
            elif not path.endswith("/"):
                on_skip(path)
            elif os.path.realpath(path) not in visited:
                yield from visit(path)

    root = f"{folder.as_posix().rstrip('/')}/".removeprefix("./")
    if not (found := list(visit(root))):
        raise DatasetError(
            f"{folder} contains no files with an image suffix, such as .jpg. Check the path."
        )
    return found
