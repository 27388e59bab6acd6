"""`convserve serve`"""

import logging
import re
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


def _device(ctx: click.Context, param: click.Parameter, value: str) -> str:
    if not re.fullmatch("auto|cpu|cuda(:[0-9]{1,3})?", value):
        raise click.BadParameter(f"Use auto, cpu, cuda, or cuda:N for one GPU, not {value!r}.")
    return value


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
    metavar="auto|cpu|cuda[:N]",
    callback=_device,
    default="auto",
    help="auto takes CUDA where it works; cuda never falls back.",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fast"]),
    default="fp32",
    help="fp32 gives PyTorch's answers. fast takes int8 on a CPU and fp16 on CUDA.",
)
@click.option(
    "--max-queue",
    type=click.IntRange(min=1),
    metavar="N",
    default=1024,
    help="Images held at once. Calls past that are refused, and streams wait.",
)
@click.option(
    "--cuda-fast-path",
    is_flag=True,
    help="Experimental: CUDA graphs, and decoding and resizing on the GPU.",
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
