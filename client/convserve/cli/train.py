"""`convserve train`"""

import os
from pathlib import Path

import click

from convserve.cli.options import check_replaceable
from convserve.cli.terminal import TerminalProgress
from convserve_models.choices import require


@click.command()
@click.argument("model", type=click.Choice(["lenet5"]))
@click.option(
    "--data",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder with MNIST's four files.",
)
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The weights file to write. Pass it to `convserve export lenet5 --weights FILE`.",
)
@click.option(
    "--epochs",
    type=click.IntRange(min=1),
    metavar="N",
    default=30,
    help="The number of passes over the training digits.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32),
    metavar="N",
    default=0,
    help="The random seed for the initial weights, the order of the digits and their distortions.",
)
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def train(model: str, data: Path, out: Path, epochs: int, seed: int, force: bool) -> None:
    """Train LeNet-5 on MNIST. This takes a few minutes on a CPU."""
    check_replaceable(out, force)
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out if out.exists() else out.parent, os.W_OK):
        raise click.BadParameter(
            f"{out} can't be written. Choose another path.", param_hint="--out"
        )
    require("cpu", "export")
    from convserve_models.train import train_lenet5

    progress = TerminalProgress()
    accuracy = train_lenet5(data, out, epochs, seed, progress)
    progress.say(f"Wrote {out}. Its accuracy on the test digits is {accuracy:.2%}.")
