"""`convserve classify`"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from convserve import Result
from convserve.classes import ALL_CLASSES, is_tagger
from convserve.cli import options
from convserve.cli.classify_csv import CsvReport
from convserve.cli.classify_display import JsonReport, TableReport
from convserve.cli.classify_embeddings import EmbeddingsReport
from convserve.cli.place import Place, place_options
from convserve.cli.signals import uninterrupted
from convserve.cli.terminal import TerminalProgress
from convserve_proto import DEFAULT_TOP_K
from convserve_proto.files.images import find_images

_MAX_CSV_TOP_K = 8000  # Spreadsheets have 16,384 columns.


@click.command()
@click.argument(
    "paths",
    metavar="PATH...",
    nargs=-1,
    required=True,
    type=click.Path(readable=False, path_type=Path),
)
@place_options
@click.option(
    "--top-k",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"Labels for each image; by default {DEFAULT_TOP_K}, or 1 with --csv.",
)
@options.timeout_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, an object for each file.")
@click.option("--csv", type=options.OutputFile(), help="Write a row for each file to this file.")
@click.option("--resume", is_flag=True, help="Add the files that --csv does not list yet.")
@click.option(
    "--embeddings",
    type=options.OutputFile(),
    help="Write each file's embedding to this .npz or .npy.",
)
@click.option("--force", is_flag=True, help="Replace the --csv or --embeddings file if it exists.")
def classify(
    paths: Sequence[Path],
    place: Place,
    top_k: int | None,
    timeout: float,
    as_json: bool,
    csv: Path | None,
    resume: bool,
    embeddings: Path | None,
    force: bool,
) -> None:
    """Classify image files, and the images in folders and their subfolders.

    A file that can't be read is reported in its place, and the exit code is then 1.
    """
    if (resume or (force and not embeddings)) and not csv:
        raise click.UsageError("--resume and --force need --csv FILE.")
    if resume and embeddings:
        raise click.UsageError("--embeddings can't be resumed. Leave out one of the two.")
    vectors = embeddings and EmbeddingsReport(embeddings, force)
    if resume and force:
        raise click.UsageError("Give --resume or --force, not both.")
    top_k = top_k or (1 if csv else DEFAULT_TOP_K)
    if csv and top_k > _MAX_CSV_TOP_K:
        raise click.UsageError(f"--csv takes a --top-k of up to {_MAX_CSV_TOP_K:,}. Use --json.")
    progress, failed, drafted, ran = TerminalProgress(), 0, 0, ""
    with contextlib.ExitStack() as stack:
        reports: list[JsonReport | TableReport] = []
        if as_json:
            reports.append(stack.enter_context(contextlib.closing(JsonReport())))
        table = csv and stack.enter_context(
            contextlib.closing(CsvReport(csv, top_k, resume, force))
        )
        files = _files(paths, progress)
        if table:
            if table.rows_before or len(paths) > 1:  # One folder gives each file once.
                files = table.missing(files)
            if table.rows_before:
                progress.say(f"{csv} has {table.rows_before:,} files, and {len(files):,} are left.")
        elif not (as_json or vectors):
            reports.append(TableReport(files))

        classifier, started = stack.enter_context(place.open()), time.perf_counter()
        tagging = bool(table) and is_tagger(
            classifier.list_models(timeout=timeout), place.model, place.version
        )
        outcomes = classifier.classify_many(
            files,
            place.model,
            version=place.version,
            top_k=ALL_CLASSES if tagging else top_k,
            embedding=bool(vectors),
            timeout=timeout,
            return_exceptions=True,
        )
        stack.enter_context(contextlib.closing(outcomes))
        for file, outcome in zip(progress.track(files, "Classifying"), outcomes, strict=True):
            with uninterrupted():
                if table:
                    table.add(file, outcome, tagging)
                if vectors:
                    vectors.add(file, outcome)
                if tagging and isinstance(outcome, Result):
                    outcome = replace(outcome, predictions=outcome.predictions[:top_k])
                for report in reports:
                    report.add(file, outcome)
            if isinstance(outcome, Result):
                ran = f" with {outcome.model} v{outcome.version}"
                ran += f" ({outcome.precision} on {outcome.device})"
                drafted += outcome.draft
            else:
                failed += 1

    if vectors:
        with uninterrupted():
            vectors.write(files)
    summary = f"Classified {len(files) - failed} of {len(files)}{ran}"
    progress.say(f"{summary} in {time.perf_counter() - started:.2f} s.")
    if drafted:
        progress.say(f"The draft network answered {drafted} of them.")
    if table and (failed := failed + table.errors_before):
        raise click.ClickException(f"{failed} could not be classified. {csv} has the reasons.")
    if failed:
        raise click.ClickException(f"{failed} could not be classified.")


def _files(paths: Sequence[Path], progress: TerminalProgress) -> list[str]:
    """A named file is taken whatever its suffix. One that is missing fails later, in its turn."""
    files, others = list[str](), Counter[str]()

    def pass_over(file: str) -> None:
        others[os.path.splitext(file)[1].lower() or "no suffix"] += 1  # noqa: PTH122

    for path in paths:
        files += find_images(path, pass_over) if path.is_dir() else [str(path)]
    if others:
        kinds = ", ".join(suffix for suffix, _ in others.most_common(5))
        progress.say(
            f"Passed over {others.total():,} of the files, which are not images ({kinds})."
        )
    return files
