"""The `convserve` command. Each subcommand imports its heavy dependencies only when it runs."""

import errno
import io
import sys
from typing import Any

import click

from convserve.cli import signals
from convserve.cli.bench import bench
from convserve.cli.classify import classify
from convserve.cli.evaluate import evaluate
from convserve.cli.export import export
from convserve.cli.inspect import inspect
from convserve.cli.promote import promote
from convserve.cli.serve import serve
from convserve.cli.terminal import printable
from convserve.cli.train import train
from convserve.errors import ConvserveError
from convserve_models.errors import ModelError
from convserve_proto.files.errors import CredentialsError, DatasetError
from convserve_server.errors import ServeError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Shows errors that the user can fix as one message. Only bugs get a traceback."""
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(signals.exit_code())
        except (ConvserveError, CredentialsError, DatasetError, ModelError, ServeError) as error:
            raise click.ClickException(printable(str(error))) from error
        except OSError as error:
            if error.errno == errno.EPIPE:  # As with `| head`. click then exits quietly.
                raise
            raise click.ClickException(printable(str(error))) from error


@click.group(
    cls=_Commands,
    commands=[bench, classify, evaluate, export, inspect, promote, serve, train],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="convserve")
def main() -> None:
    """Export CNN image classifiers from PyTorch, and run, evaluate or serve them."""
    signals.interrupt_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
