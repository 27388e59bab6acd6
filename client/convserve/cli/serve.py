"""`convserve serve`"""

import logging
from typing import Any

import click

from convserve.cli.extras import require
from convserve_proto import DEFAULT_HOST, DEFAULT_PORT


class _Port(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).startswith("tcp://"):
            self.fail(
                f"{value!r} is what Kubernetes puts in CONVSERVE_PORT for a Service named "
                "convserve. Pass --port, or set `enableServiceLinks: false` on the pod."
            )
        return super().convert(value, param, ctx)


@click.command(context_settings={"auto_envvar_prefix": "CONVSERVE"})
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--host", default=DEFAULT_HOST, help="The address to listen on; 0.0.0.0 for all.")
@click.option(
    "--port",
    type=_Port(0, 65535),
    metavar="N",
    default=DEFAULT_PORT,
    help="The gRPC port; 0 takes a free one.",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="auto takes CUDA where it works.",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fast"]),
    default="fp32",
    help="fp32 gives PyTorch's answers. fast takes int8 where it passed its accuracy gate.",
)
@click.option(
    "--max-queue",
    type=click.IntRange(min=1),
    metavar="N",
    default=1024,
    help="Images held at once. Calls past that are refused, and streams wait.",
)
def serve(**options: Any) -> None:
    """Serve models over gRPC.

    Each MODEL is a zoo name (lenet5, alexnet, vgg16, resnet18, resnet50), a bundle's folder, or
    a folder of bundles laid out as NAME/VERSION/. Every option can also be set in the
    environment, as CONVSERVE_PORT sets --port.
    """
    if not options["host"].strip():
        raise click.BadParameter("It is empty. Use 0.0.0.0 for all addresses.", param_hint="--host")
    require("cpu")
    from convserve_server import app

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("convserve_server").setLevel(logging.INFO)
    app.serve(app.Settings(**options))
