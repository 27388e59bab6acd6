"""`convserve export`"""

import signal
import sys
from pathlib import Path

import click

from convserve.cli.extras import require
from convserve.cli.terminal import TerminalProgress

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("model")
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The bundle's folder, new or empty.",
)
@click.option("--name", metavar="NAME", help="The name to serve it under; by default MODEL.")
@click.option("--weights", type=_FILE, help="Your own state dict (.pt, .pth or .safetensors).")
@click.option(
    "--preprocess",
    metavar="PRESET",
    help="How your own weights were trained: imagenet, imagenet-235, imagenet-squash or digit.",
)
@click.option("--labels", type=_FILE, help="Class names, one on each line.")
@click.option(
    "--calibrate",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="IMAGE_DIR",
    help="Add an int8 variant, calibrated and checked on these images (116 or more).",
)
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="The share of images on which int8 must give FP32's top-1; "
    "by default 0.95 where they have no labels.",
)
@click.option("--force", is_flag=True, help="Replace a bundle that is already in DIR.")
def export(
    model: str,
    out: Path,
    name: str | None,
    weights: Path | None,
    preprocess: str | None,
    labels: Path | None,
    calibrate: Path | None,
    min_agreement: float | None,
    force: bool,
) -> None:
    """Write a zoo model as a bundle, checked against PyTorch.

    MODEL is lenet5, alexnet, vgg16, resnet18 or resnet50.
    """
    if min_agreement is not None and not calibrate:
        raise click.UsageError("--min-agreement needs --calibrate.")
    require("cpu", "export")
    from convserve_models.export import export_bundle
    from convserve_models.export.destination import check_destination
    from convserve_models.export.source import zoo_classifier

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # To clean up.
    check_destination(out, force)  # Before a long download.
    int8 = export_bundle(
        zoo_classifier(model, weights, labels, preprocess),
        out,
        TerminalProgress(),
        name=model if name is None else name,
        calibrate=calibrate,
        min_agreement=min_agreement,
        replace=force,
    )
    if calibrate and not int8:
        raise click.ClickException(
            "No int8 variant passed the gate, so the bundle has none. Try more images, "
            "like those that the network was trained on, or, without labels, a lower "
            "--min-agreement."
        )
