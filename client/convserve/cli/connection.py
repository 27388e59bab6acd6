"""The options that say which server to call, and how."""

from pathlib import Path
from typing import Any

import click

from convserve._transport.route import DEFAULT_TARGET, Route, Tls
from convserve.cli.options import EXISTING_FILE, together
from convserve.cli.terminal import printable
from convserve_proto.files.credentials import KEY_VARIABLE, read_keys

CONNECTION_NAMES = ("target", "tls", "tls_ca", "tls_cert", "tls_key", "api_key_file")

add_connection_options = together(
    click.option(
        "--target",
        metavar="HOST:PORT[,...]",
        default=DEFAULT_TARGET,
        help="The server's address. If you list several, calls go to each in turn.",
    ),
    click.option(
        "--tls/--no-tls",
        default=None,
        help="Use TLS. --no-tls allows sending the API key to another machine without it.",
    ),
    click.option(
        "--tls-ca", type=EXISTING_FILE, help="Use TLS, and trust only this certificate authority."
    ),
    click.option("--tls-cert", type=EXISTING_FILE, help="Use TLS, with this client certificate."),
    click.option(
        "--tls-key", type=EXISTING_FILE, help="The private key of the client certificate."
    ),
    click.option(
        "--api-key-file",
        type=EXISTING_FILE,
        help=f"A file that contains the API key. You can also set {KEY_VARIABLE}.",
    ),
)


def connection_from(
    target: str,
    tls: bool | None,
    tls_ca: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    api_key_file: Path | None,
) -> dict[str, Any]:
    """Checks the options, and returns them as arguments for Client or Bench."""
    files = Tls(tls_ca, tls_cert, tls_key) if tls_ca or tls_cert or tls_key else None
    if files and tls is False:
        raise click.UsageError("--no-tls can't be combined with --tls-ca, --tls-cert or --tls-key.")
    try:
        key = next(iter(read_keys(api_key_file)), None)
        Route(target, files or tls, key)
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from error
    return {"target": target, "tls": files or tls, "api_key": key}
