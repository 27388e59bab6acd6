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
    help=f"How many classes to show for each image. The default is {DEFAULT_TOP_K}, or 1 with "
    "--csv.",
)
@options.timeout_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@click.option("--csv", type=options.OutputFile(), help="Write the results to this CSV file.")
@click.option(
    "--resume",
    is_flag=True,
    help="Continue an interrupted run, and skip the images that the --csv file already lists.",
)
@click.option(
    "--embeddings",
    type=options.OutputFile(),
    help="Write each image's embedding to this .npz or .npy file.",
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
    """Classify images, with a server or without one.

    Each PATH is an image file, or a folder that is searched recursively. If a file can't be read,
    its error appears instead of a result, and the exit code is 1.
    """
    top_k = top_k or (1 if csv else DEFAULT_TOP_K)
    _check_output_options(csv, embeddings, top_k, resume, force)
    vectors = embeddings and EmbeddingsReport(embeddings, force)
    progress = TerminalProgress()
    failed = drafted = 0
    last_result: Result | None = None
    with contextlib.ExitStack() as stack:
        reports: list[JsonReport | TableReport] = []
        if as_json:
            reports.append(stack.enter_context(contextlib.closing(JsonReport())))
        table = csv and stack.enter_context(
            contextlib.closing(CsvReport(csv, top_k, resume, force))
        )
        files = _files(paths, progress)
        if table:
            if table.rows_before or len(paths) > 1:  # A single folder has no duplicates.
                files = table.missing(files)
            if table.rows_before:
                progress.say(f"{csv} lists {table.rows_before:,} files. {len(files):,} are left.")
        elif not (as_json or vectors):
            reports.append(TableReport(files))

        classifier = stack.enter_context(place.open())
        started = time.perf_counter()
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
                    vectors.add(outcome)
                if tagging and isinstance(outcome, Result):
                    outcome = replace(outcome, predictions=outcome.predictions[:top_k])
                for report in reports:
                    report.add(file, outcome)
            if isinstance(outcome, Result):
                last_result = outcome
                drafted += outcome.draft
            else:
                failed += 1

    if vectors:
        with uninterrupted():
            vectors.write(files)
    summary = f"Classified {len(files) - failed} of {len(files)}"
    if last_result:
        summary += f" with {last_result.model} v{last_result.version}"
        summary += f" ({last_result.precision} on {last_result.device})"
    progress.say(f"{summary} in {time.perf_counter() - started:.2f} s.")
    if drafted:
        progress.say(f"The draft network answered {drafted} of them.")
    if table and (failed := failed + table.errors_before):
        raise click.ClickException(f"{failed} could not be classified. See {csv} for the errors.")
    if failed:
        raise click.ClickException(f"{failed} could not be classified.")


def _check_output_options(
    csv: Path | None, embeddings: Path | None, top_k: int, resume: bool, force: bool
) -> None:
    if resume and not csv:
        raise click.UsageError("--resume needs --csv FILE.")
    if force and not (csv or embeddings):
        raise click.UsageError("--force needs --csv FILE or --embeddings FILE.")
    if resume and embeddings:
        raise click.UsageError("--resume can't be combined with --embeddings.")
    if resume and force:
        raise click.UsageError("Give --resume or --force, not both.")
    if csv and top_k > _MAX_CSV_TOP_K:
        raise click.UsageError(
            f"With --csv, --top-k can be at most {_MAX_CSV_TOP_K:,}. For more, use --json."
        )


def _files(paths: Sequence[Path], progress: TerminalProgress) -> list[str]:
    """Expands the folders. A named file is kept even if it is missing or has another suffix."""
    files: list[str] = []
    skipped = Counter[str]()

    def count_skipped(file: str) -> None:
        skipped[os.path.splitext(file)[1].lower() or "no suffix"] += 1  # noqa: PTH122

    for path in paths:
        files += find_images(path, count_skipped) if path.is_dir() else [str(path)]
    if skipped:
        kinds = ", ".join(suffix for suffix, _ in skipped.most_common(5))
        progress.say(f"Skipped {skipped.total():,} of the files, which are not images ({kinds}).")
    return files
