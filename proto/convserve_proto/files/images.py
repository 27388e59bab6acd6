"""Finding the images in a folder."""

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


def find_images(folder: Path, pass_over: Callable[[str], object] = lambda path: None) -> list[str]:
    """The images in a folder and its subfolders, sorted by the code points of their paths.

    Hidden entries are left out, and `pass_over` is told of each other file. Raises DatasetError if
    there are no images, and OSError for a folder that can't be read. The paths are strings, which
    take a third of the memory of a Path.
    """
    visited = set()

    def visit(prefix: str) -> Iterator[str]:
        visited.add(os.path.realpath(prefix))  # A link may lead back to a folder above it.
        with os.scandir(prefix or ".") as entries:
            # With its slash, a folder sorts as the paths in it do: day-2/ comes before day/.
            paths = [prefix + e.name + "/" * e.is_dir() for e in entries if e.name[0] != "."]
        for path in sorted(paths):
            if is_image_name(path):
                yield path
            elif not path.endswith("/"):
                pass_over(path)
            elif os.path.realpath(path) not in visited:
                yield from visit(path)

    if not (found := list(visit(f"{folder.as_posix().rstrip('/')}/".removeprefix("./")))):
        raise DatasetError(
            f"{folder} holds no files with an image's suffix, such as .jpg or .png. Check the path."
        )
    return found
