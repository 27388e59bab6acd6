"""Options that several commands share."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from convserve.arguments import DEFAULT_TIMEOUT
from convserve_models.choices import PRECISIONS, check_device

Command = TypeVar("Command", bound=Callable[..., None])

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
SECONDS = click.FloatRange(0, 1e6, min_open=True)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(options), command)


def height_and_width(text: str) -> tuple[int, int]:
    side = "0*([1-9][0-9]{0,5})"
    if not (match := re.fullmatch(f"{side}(?:[xX,]{side})?", text)):
        raise ValueError(f"{text!r} is not a size in pixels, such as 224 or 192x256.")
    return int(match[1]), int(match[2] or match[1])


class OutputFile(click.Path):
    """A file to write. Its folder is checked at once, so that a long run is not wasted."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            self.fail(f"{path.parent} is not a writable folder.", param, ctx)
        return path


def check_replaceable(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise click.UsageError(f"{path} exists. Add --force to replace it.")


model_option = click.option(
    "--model",
    metavar="NAME",
    help="The model's name. It is needed only if the server has several models.",
)
version_option = click.option(
    "--version",
    type=click.IntRange(1, 2**32 - 1),
    metavar="N",
    help="The model's version. The default is the promoted one, or else the highest.",
)
timeout_option = click.option(
    "--timeout",
    type=SECONDS,
    metavar="SECONDS",
    default=DEFAULT_TIMEOUT,
    help="How long to wait for each answer.",
)
device_option = click.option(
    "--device",
    type=check_device,
    metavar="auto|cpu|cuda[:N]",
    default="auto",
    help="Where to run the model. auto uses a GPU if one works, and otherwise the CPU. cuda fails "
    "if it can't use the GPU.",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="fp32",
    help="fp32 gives PyTorch's answers, with probabilities within 0.04 on 99% of photos. "
    "fast uses int8 on a CPU and fp16 on CUDA. fastest also lets the bundle's smaller draft "
    "network answer when it is confident.",
)
