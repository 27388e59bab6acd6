"""`convserve evaluate`"""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from convserve import Client, LocalModel
from convserve.cli import options
from convserve.cli.place import Place, place_options
from convserve.cli.terminal import TerminalProgress, printable
from convserve_models.choices import PRECISIONS, require
from convserve_models.errors import ImageError, ModelError
from convserve_proto.files.errors import DatasetError

if TYPE_CHECKING:
    from convserve.evaluate.html import Thumbnail

T = TypeVar("T")

_THUMBNAIL_SIDE = 240


@click.command()
@click.argument("data", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@place_options
@click.option(
    "--against",
    metavar="VERSION_OR_MODEL",
    help="Compare the answers with those of a second model. Give a version number, a model on the "
    "server as NAME[:VERSION], a bundle's folder or, with --local, another precision.",
)
@click.option(
    "--min-top1",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="Exit with 1 if the top-1 accuracy is below this share, as in 0.9.",
)
@options.timeout_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the tables.")
@click.option(
    "--html",
    type=options.OutputFile(),
    help="Also write the report, with charts and thumbnails, to this HTML file.",
)
@click.option("--force", is_flag=True, help="Replace the --html file if it exists.")
def evaluate(
    data: Path,
    place: Place,
    against: str | None,
    min_top1: float | None,
    timeout: float,
    as_json: bool,
    html: Path | None,
    force: bool,
) -> None:
    """Measure a model's accuracy, or compare two models.

    DIR is a folder of images. The labels come from its labels.csv, which lists each image's path
    and label, or else from its labels.txt or the names of its subfolders. You can also give such a
    CSV file instead of a folder. The exit code is 1 if an image can't be read.
    """
    from convserve.cli.evaluate_display import print_evaluation
    from convserve.evaluate import figures, tags
    from convserve.evaluate.html import html_report
    from convserve.evaluate.subject import Subject
    from convserve_proto.files.labelled import read_image_set

    if html:
        options.check_replaceable(html, force)
    images = read_image_set(data)
    progress = TerminalProgress()
    with contextlib.ExitStack() as stack:
        classifier = stack.enter_context(place.open())
        subject = Subject(classifier, place.model, place.version, timeout)
        other = None

        def truth(read: Callable[[list[str]], T]) -> T | None:
            try:
                return read(subject.names)
            except DatasetError as error:
                if images.label_file or not against or min_top1 is not None:
                    raise
                if any(images.labels):
                    progress.say(f"{error} Until then, only the models' agreement is measured.")
                return None

        if against:
            here = dataclasses.replace(place, model=subject.model.name)
            there = _place_of(against, here, classifier, timeout)
            other = Subject(stack.enter_context(there.open()), there.model, there.version, timeout)
            if other.model.head != subject.model.head:
                raise click.ClickException(
                    f"A model with a {subject.model.head} head can't be compared with one that has "
                    f"a {other.model.head} head. Export both with the same --head."
                )
        evaluation = (
            tags.evaluate(images, truth(images.tags), subject, other, progress.track)
            if subject.model.head == "sigmoid"
            else figures.evaluate(images, truth(images.classes), subject, other, progress.track)
        )

    if as_json:
        print(json.dumps(dataclasses.asdict(evaluation)))
    else:
        print_evaluation(evaluation)
    if html:
        html.write_text(html_report(evaluation, _thumbnails()), "utf-8", "backslashreplace")
    failures = []
    if evaluation.unreadable:
        failures.append(f"{len(evaluation.unreadable):,} of the images could not be read.")
    if min_top1 is not None and evaluation.top1 is not None and evaluation.top1 < min_top1:
        failures.append(f"Top-1 is {evaluation.top1:.2%}, under {min_top1:.2%}.")
    if failures:
        raise click.ClickException(" ".join(failures))


def _place_of(against: str, place: Place, classifier: Client | LocalModel, timeout: float) -> Place:
    """Returns where the second model runs. Whatever `against` leaves out comes from `place`."""
    name, _, version = against.rpartition(":")
    if not (version.isdecimal() and 0 < int(version) < 2**32):
        name, version = against, ""
    number = int(version) if version else None
    if not name:
        return dataclasses.replace(place, version=number)
    if place.local is None and name in {m.name for m in classifier.list_models(timeout=timeout)}:
        return dataclasses.replace(place, model=name, version=number)
    if name in PRECISIONS and place.local is not None:
        return dataclasses.replace(place, precision=name, version=number or place.version)
    if place.local is None and not Path(name).is_dir():
        raise click.BadParameter(
            printable(f"The server has no model {name!r}, and no folder has that name. ")
            + "To compare with another precision, use --local, or give the bundle's folder to run "
            "it locally in FP32.",
            param_hint="--against",
        )
    return dataclasses.replace(place, local=name, model=None, version=number)


def _thumbnails() -> "Thumbnail":
    try:
        require("cpu")
    except ModelError as error:
        print(f"The report has no thumbnails. {error}", file=sys.stderr)
        return lambda file: None
    from convserve_models.imaging import thumbnail

    def of_file(file: str) -> bytes | None:
        with contextlib.suppress(ImageError, OSError):
            return thumbnail(Path(file).read_bytes(), _THUMBNAIL_SIDE)
        return None

    return of_file
