"""Folders of images and files of labels, read in one way by export, classify and bench."""

import json
import os
import re
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"}
    | {".tif", ".tiff", ".webp"}
)
LABELS_FILE = "labels.txt"
_MAX_LABEL_BYTES = 64 * 2**20
_JSON_FORMS = 'Write ["cat", "dog"], {"0": "cat", "1": "dog"} or {"cat": 0, "dog": 1}.'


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


def labelled_images(folder: Path, classes: Collection[str] = ()) -> list[tuple[Path, str | None]]:
    """A folder's images, each with its line of the folder's labels.txt if there is one.

    If not, and all images lie in subfolders named after `classes`, those names are the labels.
    """
    paths, file = find_images(folder), folder / LABELS_FILE
    if not file.exists():
        names = [path.relative_to(folder).parts[0] for path in paths]
        by_folder = set(names).issubset(classes)
        return [(p, name if by_folder else None) for p, name in zip(paths, names, strict=True)]
    labels = _lines(_read_text(file), file)
    if len(labels) != len(paths):
        raise DatasetError(
            f"{file} has {len(labels)} labels for {len(paths)} images. It needs one line for each "
            "image, in the order of their sorted paths."
        )
    return list(zip(paths, labels, strict=True))


def read_class_names(path: Path) -> list[str]:
    """In class order, from lines of text, from JSON, or from the subfolders of an ImageFolder."""
    if path.is_dir():
        return sorted(entry.name for entry in path.glob("[!.]*") if entry.is_dir())
    text = _read_text(path)
    if path.suffix.lower() != ".json" and not re.match(r'\s*(\{|\[\s*")', text):
        return _lines(text, path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{path} is not valid JSON ({error}). {_JSON_FORMS}") from error
    if isinstance(content, dict):
        content = _in_class_order(content.get("id2label", content), path)
    if not isinstance(content, list) or not all(isinstance(name, str | int) for name in content):
        raise DatasetError(f"{path} holds no class names. {_JSON_FORMS}")
    return [str(name) for name in content]


def _in_class_order(table: object, path: Path) -> list[object] | None:
    """Keys are always text, so a map such as {"10": 1} goes from names to numbers."""
    if not isinstance(table, dict):
        return None
    if all(key.isdecimal() and not isinstance(value, int) for key, value in table.items()):
        # ImageNet's class index has a WordNet id before each name.
        pairs = [(n, v[-1] if isinstance(v, list) and v else v) for n, v in table.items()]
    elif all(str(value).isdecimal() for value in table.values()):
        pairs = [(n, name) for name, n in table.items()]
    else:
        return None
    names = {int(n): name for n, name in pairs}
    if gaps := set(range(len(pairs))) - names.keys():
        raise DatasetError(
            f"{path} has no name for class {min(gaps)}. Number the classes from 0, with no gaps."
        )
    return [names[n] for n in range(len(names))]


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_LABEL_BYTES:
        raise DatasetError(f"{path} is over {_MAX_LABEL_BYTES >> 20} MiB. Is it a file of labels?")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def _lines(text: str, path: Path) -> list[str]:
    """Blank lines at either end are dropped. One in between could shift labels, and is refused."""
    lines = [line.strip() for line in text.split("\n")]
    filled = [n for n, line in enumerate(lines) if line]
    for n, following in pairwise(filled):
        if following != n + 1:
            raise DatasetError(f"Line {n + 2} of {path} is blank. Put one label on each line.")
    return [lines[n] for n in filled]
