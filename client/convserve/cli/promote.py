"""`convserve promote`"""

from pathlib import Path

import click

from convserve.cli.terminal import TerminalProgress
from convserve_models.choices import require


@click.command()
@click.argument(
    "model",
    metavar="REPOSITORY/NAME",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.argument("version", type=click.IntRange(min=1))
def promote(model: Path, version: int) -> None:
    """Make VERSION the default version of a model.

    The default version answers the calls that don't ask for a version. The choice is saved in the
    model's folder, so every server that watches the folder follows it, even after a restart. The
    other versions stay loaded, and answer the calls that ask for them. To roll back, promote the
    earlier version.
    """
    require("cpu")
    from convserve_models.bundle.promotion import promote

    promote(model, version, TerminalProgress())
