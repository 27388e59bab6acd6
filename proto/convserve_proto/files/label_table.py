"""A CSV file that gives each image's path and label."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from convserve_proto.files.cells import as_titles, from_cell
from convserve_proto.files.errors import DatasetError
from convserve_proto.files.images import is_image_name
from convserve_proto.files.text import read_text

# Column names, in lower case without punctuation. If a file has several, the first one here wins.
_PATH_HEADERS = ("path", "filepath", "imagepath", "file", "filename", "image", "imagename")
_LABEL_HEADERS = ("label", "class", "classname", "category", "classindex", "classid", "target")
_TITLE_ROWS = 10


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return from_cell(self.cells[column]) if column < len(self.cells) else ""


class _Layout(NamedTuple):
    header_line: int
    path: int
    label: int
    width: int


def read_label_table(file: Path) -> dict[Path, str]:
    """Paths are relative to the file's folder, or to one named like it (train/ for train.csv)."""
    labels: dict[Path, str] = {}
    folder = None
    for line, name, label in _entries(file):
        if not name:
            raise DatasetError(f"Line {line} of {file} needs both an image's path and its label.")
        folder = folder or next(
            (f for f in (file.parent, file.with_suffix("")) if _find(f, name)), file.parent
        )
        if not (path := _find(folder, name)):
            raise DatasetError(
                f"Line {line} of {file} lists {name[:300]!r}, and there is no such file in "
                f"{folder.absolute()}. Correct the path, or remove the line."
            )
        if labels.setdefault(path, label) != label:
            raise DatasetError(
                f"Line {line} of {file} labels {name!r} as {label!r}, and an earlier line as "
                f"{labels[path]!r}. Keep one of them."
            )
    if not labels:
        raise DatasetError(f"{file} lists no images. Add a line for each, as in cat/1.jpg,cat.")
    return labels


def _find(folder: Path, name: str) -> Path | None:
    paths = (folder / spelling for spelling in (name, name.replace("\\", "/")))
    return next((path for path in paths if path.is_file()), None)


def _entries(file: Path) -> Iterator[tuple[int, str, str]]:
    """Yields each row's line number, path and label."""
    text = read_text(file)
    for delimiter in ",;\t":
        if layout := _layout(itertools.islice(_rows(text, delimiter, file), _TITLE_ROWS)):
            break
    else:
        raise DatasetError(
            f"The columns of {file} are not clear. Start it with the line `path,label`, and give "
            "each image's path and its class's name or number."
        )
    for row in _rows(text, delimiter, file):
        if row.line > layout.header_line:
            if any(row.cells[layout.width :]):
                raise DatasetError(
                    f"Line {row.line} of {file} has more than {layout.width} cells. Put quotes "
                    f"around a path or label that contains a {delimiter!r}."
                )
            yield row.line, row.cell(layout.path), row.cell(layout.label)


def _rows(text: str, delimiter: str, file: Path) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield _Row(reader.line_num, cells)
    except csv.Error as error:
        raise DatasetError(
            f"Line {reader.line_num} of {file} is not valid CSV ({error}). Check its quotes."
        ) from error


def _layout(rows: Iterator[_Row]) -> _Layout | None:
    """Finds the columns from the header or, without one, from the first row that names an image."""
    for line, cells in rows:
        names = as_titles(cells)
        path, label = (
            [names.index(name) for name in known if name in names]
            for known in (_PATH_HEADERS, _LABEL_HEADERS)
        )
        if path and label:
            return _Layout(line, path[0], label[0], len(cells))
        filled = [n for n, cell in enumerate(cells) if cell]
        if images := [n for n in filled if is_image_name(cells[n])]:
            others = [n for n in filled if n != images[0]]
            clear = len(others) == 1
            return _Layout(line - 1, images[0], others[0], max(filled) + 1) if clear else None
    return None
