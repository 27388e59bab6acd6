"""`convserve classify`"""

import contextlib
import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from convserve import Client, ConvserveError, Result
from convserve.cli.connection import connection_options
from convserve.cli.terminal import TerminalProgress, printable
from convserve.wire import DEFAULT_TIMEOUT
from convserve_proto import DEFAULT_TOP_K
from convserve_proto.datasets import find_images


@click.command()
@click.argument(
    "paths",
    metavar="PATH...",
    nargs=-1,
    required=True,
    type=click.Path(readable=False, path_type=Path),
)
@connection_options
@click.option("--model", metavar="NAME", help="Needed only if the server has several.")
@click.option(
    "--version",
    type=click.IntRange(1, 2**32 - 1),
    metavar="N",
    help="The model's version; by default the highest.",
)
@click.option(
    "--top-k",
    type=click.IntRange(min=1),
    metavar="N",
    default=DEFAULT_TOP_K,
    help="Labels for each image.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="SECONDS",
    default=DEFAULT_TIMEOUT,
    help="The longest wait for each next answer.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, an object for each file.")
def classify(
    paths: Sequence[Path],
    connection: dict[str, Any],
    model: str | None,
    version: int | None,
    top_k: int,
    timeout: float,
    as_json: bool,
) -> None:
    """Classify image files, and the images in folders and their subfolders.

    A file that can't be read is reported in its place, and the exit code is then 1.
    """
    # A named file is sent whatever its suffix. One that is missing fails later, in its turn.
    files = [file for path in paths for file in (find_images(path) if path.is_dir() else [path])]
    progress, started = TerminalProgress(), time.perf_counter()
    report = _JsonReport() if as_json else _TableReport(files)
    failed, ran = 0, ""
    with Client(**connection) as client, contextlib.closing(report):
        outcomes = client.classify_many(
            files, model, version=version, top_k=top_k, timeout=timeout, return_exceptions=True
        )
        for file, outcome in zip(progress.track(files, "Classifying"), outcomes, strict=True):
            report.add(file, outcome)
            if isinstance(outcome, Result):
                ran = f" with {outcome.model} ({outcome.precision} on {outcome.device})"
            else:
                failed += 1

    summary = f"Classified {len(files) - failed} of {len(files)}{ran}"
    progress.say(f"{summary} in {time.perf_counter() - started:.2f} s.")
    if failed:
        raise click.ClickException(f"{failed} could not be classified.")


class _TableReport:
    """Prints rows as they come, so that memory stays flat and a long run can be followed."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._width = min(60, max(len("File"), *(len(str(file)) for file in files)))
        self._header = f"{'File':{self._width}}  Probability  Label\n"

    def add(self, file: Path, outcome: Result | ConvserveError) -> None:
        if isinstance(outcome, Result):
            cells = [(f"{p.probability:.1%}", p.label) for p in outcome.predictions]
        else:
            cells = [("error", str(outcome))]
        name = printable(str(file))
        width = max(self._width, len(name))
        rows = (
            f"{'' if n else name:{width}}  {value:>11}  {printable(text)}"
            for n, (value, text) in enumerate(cells)
        )
        print(self._header + "\n".join(rows), flush=True)
        self._header = ""

    def close(self) -> None:
        pass


class _JsonReport:
    """One object a line. The list is closed even if the run is cut short."""

    def __init__(self) -> None:
        self._last = "["

    def add(self, file: Path, outcome: Result | ConvserveError) -> None:
        fields = (
            dataclasses.asdict(outcome) if isinstance(outcome, Result) else {"error": str(outcome)}
        )
        print(self._last if self._last == "[" else f"{self._last},")
        self._last = json.dumps({"file": str(file), **fields})

    def close(self) -> None:
        print(f"{self._last}\n]")
