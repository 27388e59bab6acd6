"""The CSV file that `convserve classify` writes, and that `--resume` reads back.

Each row is flushed before the next is written, so a crash can damage only the last row.
"""

import csv
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, TextIO

import click

from convserve import ConvserveError, Result
from convserve_proto import TAG_THRESHOLD
from convserve_proto.files.cells import from_cell, to_cell

_COLUMNS = ["file", "label", "probability", "error", "index", "tags", "draft"]
_COLUMNS += "model", "version", "precision"
_ERROR = _COLUMNS.index("error")
_MODEL_COLUMNS = slice(_COLUMNS.index("model"), len(_COLUMNS))
_START_AGAIN = "Choose another file, or start again with --force instead of --resume."


class CsvReport:
    """The file is not created or changed until there is a row to write."""

    def __init__(self, path: Path, top_k: int, resume: bool, replace: bool) -> None:
        self.rows_before = self.errors_before = 0
        self._path = path
        self._header = _COLUMNS.copy()
        for rank in range(2, top_k + 1):
            self._header += f"label_{rank}", f"probability_{rank}"
        self._top_k = top_k
        self._file: TextIO | None = None
        self._write: Callable[[list[object]], object] | None = None
        self._done: set[str] = set()
        self._earlier_model: list[str] = []
        self._whole_bytes = 0  # The offset at which the last complete row ends.
        if path.exists():
            if not (resume or replace):
                raise click.UsageError(
                    f"{path} exists. Add --resume to continue it, or --force to replace it."
                )
            self._open("a")
            if resume:
                self._read()

    def missing(self, files: Sequence[str]) -> list[str]:
        """Returns the files that have no row yet, without duplicates. Call it only once."""
        done = self._done
        self._done = set()  # Frees the memory when this returns.
        left = []
        if done and done.isdisjoint(map(_key, files)) and not any(map(os.path.exists, done)):
            raise ConvserveError(
                f"None of the files that {self._path} lists can be found from here. Run the "
                f"command in the folder where it first ran. {_START_AGAIN}"
            )
        for file in files:
            if (key := _key(file)) not in done:
                done.add(key)
                left.append(file)
        return left

    def add(self, file: str, outcome: Result | ConvserveError, tagging: bool = False) -> None:
        """With `tagging`, the result must list every class."""
        cells: list[object] = (
            [file, "", "", str(outcome)]
            if isinstance(outcome, ConvserveError)
            else self._answer(file, outcome, tagging)
        )
        self._write = self._write or self._start()
        row = [to_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        self._write(row + [""] * (len(self._header) - len(row)))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _answer(self, file: str, result: Result, tagging: bool) -> list[object]:
        ran = result.model, result.version, result.precision
        if (before := self._earlier_model) and before != [str(fact) for fact in ran]:
            earlier, now = ("{} version {} in {}".format(*facts) for facts in (before, ran))
            raise ConvserveError(
                f"{self._path} contains answers from {earlier}, but this run uses {now}. To "
                f"resume, use the same model. {_START_AGAIN}"
            )
        self._earlier_model = []
        best, *others = (
            (p.label, round(p.probability, 6)) for p in result.predictions[: self._top_k]
        )
        present = (p.label for p in result.predictions if p.probability >= TAG_THRESHOLD)
        tags = "|".join(present) if tagging else ""
        index = result.predictions[0].index
        return [file, *best, "", index, tags, int(result.draft), *ran, *itertools.chain(*others)]

    def _start(self) -> Callable[[list[object]], object]:
        file = self._file or self._open("x")
        if self._path.is_file():  # A pipe can't be truncated.
            file.truncate(self._whole_bytes)
        if not self._whole_bytes:
            csv.writer(file).writerow(self._header)
        # Quoting keeps a spreadsheet that splits at semicolons from finding a formula in a name.
        return csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerow

    def _open(self, mode: Literal["a", "x"]) -> TextIO:
        self._file = self._path.open(mode, 1, "utf-8", "backslashreplace", newline="")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConvserveError(
                    f"Another command is writing {self._path}. Wait for it, or stop it."
                ) from None
        return self._file

    def _read(self) -> None:
        with self._path.open("rb") as file:
            first_line = f"{','.join(self._header)}\r\n".encode()
            if first_line[:-1].startswith(file.read(len(first_line))):
                return  # The earlier run stopped while writing the header.
            file.seek(0)
            rows = self._whole_rows(file)
            if (header := next(rows, [])) != self._header:
                known = header[: len(_COLUMNS)] == _COLUMNS
                top_k = (len(header) - len(_COLUMNS)) // 2 + 1
                cause = (
                    f"was written with --top-k {top_k}"
                    if known
                    else "has different columns from those that --csv writes"
                )
                raise ConvserveError(f"{self._path} {cause}. {_START_AGAIN}")
            for row in rows:
                self._done.add(_key(from_cell(row[0])))
                self.rows_before += 1
                if row[_ERROR]:
                    self.errors_before += 1
                else:
                    self._earlier_model = row[_MODEL_COLUMNS]

    def _whole_rows(self, file: BinaryIO) -> Iterator[list[str]]:
        """Skips a last row that a crash cut short, and raises for damage anywhere else."""
        size = self._path.stat().st_size
        width = 0
        lines = (line.decode("utf-8-sig", "replace") for line in file if line.endswith(b"\n"))
        reader = csv.reader(lines, strict=True)
        try:
            for row in filter(None, reader):
                if len(row) != (width := width or len(row)):
                    raise csv.Error(f"{len(row)} cells instead of {width}")
                self._whole_bytes = file.tell()
                yield row
        except csv.Error as error:
            if file.tell() < size or "unexpected end" not in str(error):
                raise ConvserveError(
                    f"Line {reader.line_num} of {self._path} is damaged ({error}). Remove that "
                    "line, and try again."
                ) from error


def _key(file: str) -> str:
    """A name that is not valid UTF-8 is stored with escapes, so it is compared with them too."""
    return os.path.abspath(file).encode(errors="backslashreplace").decode()  # noqa: PTH100
