"""The options that say where a model runs: on a server, or in the command's own process."""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import click
from click.core import ParameterSource

from convserve import Client, LocalModel, load
from convserve.cli import options
from convserve.cli.connection import CONNECTION_NAMES, add_connection_options, connection_from


@dataclass(frozen=True)
class Place:
    local: str | None
    precision: str
    device: str
    connection: dict[str, Any]
    model: str | None
    version: int | None

    def open(self) -> AbstractContextManager[Client | LocalModel]:
        if self.local is None:
            return Client(**self.connection)
        warnings.filterwarnings("ignore", module="PIL")  # It warns about images that it can read.
        return load(self.local, precision=self.precision, device=self.device, version=self.version)


def place_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them to the command as one argument, `place`."""

    @functools.wraps(command)
    def placed(
        local: str | None,
        precision: str,
        device: str,
        model: str | None,
        version: int | None,
        **others: Any,
    ) -> None:
        remote = {name: others.pop(name) for name in CONNECTION_NAMES}
        if local is None:
            _refuse(
                ("precision", "device"), "needs --local. For a server, pass it to `convserve serve`"
            )
        else:
            _refuse(CONNECTION_NAMES, "is for calling a server, so it can't be used with --local")
        connection = connection_from(**remote) if local is None else {}
        command(place=Place(local, precision, device, connection, model, version), **others)

    return options.together(
        click.option(
            "--local",
            metavar="MODEL",
            help="Run this model without a server. MODEL is a bundle's folder, a folder of "
            "versions, or a built-in model such as resnet50. --precision and --device apply only "
            "with this option.",
        ),
        options.precision_option,
        options.device_option,
        add_connection_options,
        options.model_option,
        options.version_option,
    )(placed)


def _refuse(names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} {reason}.")
