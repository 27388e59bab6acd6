"""The options that say which server to call, and how."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from convserve.cli.terminal import printable
from convserve.route import DEFAULT_TARGET, Route, Tls
from convserve_proto.credentials import KEY_VARIABLE, read_keys

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = (
    click.option(
        "--target",
        metavar="HOST:PORT[,...]",
        default=DEFAULT_TARGET,
        help="The server, or several to use in turn.",
    ),
    click.option(
        "--tls/--no-tls",
        default=None,
        help="Use TLS. --no-tls lets an API key cross the network without it.",
    ),
    click.option("--tls-ca", type=_FILE, help="Use TLS, and trust this authority alone."),
    click.option("--tls-cert", type=_FILE, help="Use TLS, with this client certificate."),
    click.option("--tls-key", type=_FILE, help="That certificate's private key."),
    click.option("--api-key-file", type=_FILE, help=f"Holds the API key. Or set {KEY_VARIABLE}."),
)


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as `connection`: checked arguments for Client or Bench."""

    @functools.wraps(command)
    def connected(
        target: str,
        tls: bool | None,
        tls_ca: Path | None,
        tls_cert: Path | None,
        tls_key: Path | None,
        api_key_file: Path | None,
        **others: Any,
    ) -> None:
        files = Tls(tls_ca, tls_cert, tls_key) if tls_ca or tls_cert or tls_key else None
        if files and tls is False:
            raise click.UsageError("--no-tls can't go with --tls-ca, --tls-cert or --tls-key.")
        try:
            key = next(iter(read_keys(api_key_file)), None)
            Route(target, files or tls, key)
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from error
        command(connection={"target": target, "tls": files or tls, "api_key": key}, **others)

    return functools.reduce(lambda function, add: add(function), reversed(_OPTIONS), connected)
