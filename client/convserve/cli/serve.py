"""`convserve serve`"""

import logging
import re
import sys
from typing import Any

import click

from convserve.cli.options import EXISTING_FILE, device_option, precision_option
from convserve_models.choices import require
from convserve_models.errors import ModelError
from convserve_proto import DEFAULT_HOST, DEFAULT_HTTP_PORT, DEFAULT_PORT
from convserve_proto.files.credentials import KEY_VARIABLE
from convserve_proto.files.errors import CredentialsError
from convserve_server.errors import ServeError

_MIN_MEMORY = 100e6
_SECONDS = click.FloatRange(0, 3600)


class _Port(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).startswith("tcp://"):
            self.fail(
                f"{value!r} is what Kubernetes puts in CONVSERVE_PORT for a Service named "
                "convserve. Pass --port, or set `enableServiceLinks: false` on the pod."
            )
        return super().convert(value, param, ctx)


def _bytes(text: str) -> int:
    pattern = r"([0-9]{1,6}(?:\.[0-9]+)?) ?([MG])(i?)B?"
    if found := re.fullmatch(pattern, text.strip(), re.IGNORECASE):
        number, unit, binary = found.groups()
        size = float(number) * (1024 if binary else 1000) ** (2 if unit in "Mm" else 3)
        if size >= _MIN_MEMORY:
            return round(size)
    raise ValueError(f"Give at least 100MB, as in 800MB or 4GB, not {text!r}.")


@click.command(context_settings={"auto_envvar_prefix": "CONVSERVE"})
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--host", default=DEFAULT_HOST, help="The address to listen on. Use 0.0.0.0 for all addresses."
)
@click.option(
    "--port",
    type=_Port(0, 65535),
    metavar="N",
    default=DEFAULT_PORT,
    help="The gRPC port. With 0, a free port is chosen.",
)
@click.option(
    "--http-port",
    type=_Port(0, 65535),
    metavar="N",
    help=f"The port for HTTP calls, health checks and metrics. The default is {DEFAULT_HTTP_PORT}, "
    "or a free port if that one is taken.",
)
@device_option
@precision_option
@click.option(
    "--max-queue",
    type=click.IntRange(min=1),
    metavar="N",
    default=1024,
    help="How many images from small requests may wait in the queue. Large requests may queue four "
    "times as many. When the queue is full, calls are refused and streams wait.",
)
@click.option(
    "--max-memory",
    type=_bytes,
    metavar="SIZE",
    help="The most memory that requests may use, not counting the models, as in 4GB or 800MB. The "
    "default is 2.5GB, or half of the container's limit if that is less.",
)
@click.option(
    "--drain-delay",
    type=_SECONDS,
    metavar="SECONDS",
    default=0,
    help="After SIGTERM, report not ready but keep serving for this long, so that load balancers "
    "have time to notice.",
)
@click.option(
    "--drain-timeout",
    type=_SECONDS,
    metavar="SECONDS",
    default=30,
    help="How long the calls in progress may take to finish, once the server is stopping.",
)
@click.option(
    "--tls-cert",
    type=EXISTING_FILE,
    help="Serve both ports over TLS, with this PEM certificate chain.",
)
@click.option("--tls-key", type=EXISTING_FILE, help="The certificate's private key.")
@click.option(
    "--tls-client-ca",
    type=EXISTING_FILE,
    help="Require client certificates signed by this certificate authority.",
)
@click.option(
    "--api-key-file",
    type=EXISTING_FILE,
    help="Require one of the API keys in this file, which has one key on each line. You can also "
    f"set {KEY_VARIABLE}.",
)
@click.option(
    "--cors-origin",
    multiple=True,
    metavar="ORIGIN",
    help="Let web pages from this site, such as https://app.example.com, call the server. It can "
    "be given several times.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="The format of the log lines.",
)
@click.option("--log-requests", is_flag=True, help="Log each request's status and latency.")
@click.option(
    "--cuda-fast-path",
    is_flag=True,
    help="Use CUDA graphs, and decode and resize images on the GPU. This is experimental.",
)
def serve(**options: Any) -> None:
    """Serve models over gRPC and HTTP.

    Each MODEL is a built-in model such as resnet50, a bundle (a folder that `convserve export`
    wrote), or a folder of bundles laid out as NAME/VERSION/, which is watched for new versions.
    Every option can also be set in the environment. For example, CONVSERVE_PORT sets --port.
    """
    if not options["host"].strip():
        raise click.BadParameter("It is empty. Use 0.0.0.0 for all addresses.", param_hint="--host")
    require("cpu")
    from convserve_server import app
    from convserve_server.settings import Settings
    from convserve_server.telemetry import logs

    settings = Settings(**options)
    logs.configure(settings.log_format == "json", settings.log_requests)
    try:
        app.serve(settings)
    except (CredentialsError, ModelError, ServeError) as error:
        if settings.log_format == "text":
            raise
        logging.getLogger("convserve_server").critical("%s", error)
        sys.exit(1)
