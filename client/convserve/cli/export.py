"""`convserve export`"""

from pathlib import Path
from typing import Any, Literal

import click

from convserve.cli.options import EXISTING_FILE, height_and_width
from convserve.cli.terminal import TerminalProgress
from convserve_models.choices import parse_model, require
from convserve_proto.files.class_names import read_class_names


def numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.strip("[]()").split(",")))
    except ValueError:
        raise ValueError(f"Give one number, or three as in 0.5,0.4,0.3, not {text!r}.") from None


@click.command()
@click.argument("model")
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to write the bundle to. It must be new or empty.",
)
@click.option(
    "--name",
    metavar="NAME",
    help="The name that clients use for the model. The default is taken from MODEL.",
)
@click.option(
    "--weights",
    type=EXISTING_FILE,
    help="Your own checkpoint: a file from torch.save, or a .safetensors file.",
)
@click.option(
    "--weights-key",
    metavar="KEY",
    help="The key of the weights to use, if the checkpoint contains several sets.",
)
@click.option(
    "--labels",
    type=click.Path(exists=True, path_type=Path),
    help="The class names: a text, JSON, YAML, CSV or Python file, or the ImageFolder that you "
    "trained on.",
)
@click.option(
    "--preprocess",
    "preset",
    metavar="PRESET",
    help="The preprocessing that your weights expect: imagenet, imagenet-bicubic, imagenet-235, "
    "imagenet-squash, unit, signed, raw or digit. The options from --size to --bgr override parts "
    "of the preset, or can be given instead of one.",
)
@click.option(
    "--size",
    type=height_and_width,
    metavar="N|HxW",
    help="The height and width of the network's input.",
)
@click.option(
    "--shorter-side",
    type=click.IntRange(min=1),
    metavar="N",
    help="Resize the shorter side to N pixels, and take a center crop.",
)
@click.option(
    "--crop-rounding",
    type=click.Choice(["nearest", "down"]),
    help="How the center crop's offset is rounded: to the nearest pixel as in torchvision, or "
    "down as in transformers.",
)
@click.option(
    "--squash", is_flag=True, help="Resize the whole image, without keeping its aspect ratio."
)
@click.option(
    "--interpolation",
    type=click.Choice(["bilinear", "bicubic"]),
    help="The filter that resizes the image.",
)
@click.option(
    "--channels",
    type=click.Choice([1, 3]),
    help="1 for a network that takes grayscale images, or 3 for color.",
)
@click.option(
    "--mean",
    type=numbers,
    metavar="M[,M,M]",
    help="The mean, which is subtracted from each channel.",
)
@click.option(
    "--std",
    type=numbers,
    metavar="S[,S,S]",
    help="The standard deviation, by which each channel is then divided.",
)
@click.option(
    "--pixel-max",
    type=click.FloatRange(0, min_open=True),
    default=1,
    metavar="WHITE",
    help="The value of a white pixel on the scale of --mean and --std, such as 255.",
)
@click.option(
    "--bgr", is_flag=True, help="The network takes channels in BGR order, as OpenCV gives them."
)
@click.option(
    "--head",
    type=click.Choice(["softmax", "sigmoid"]),
    help="softmax picks one class for each image, and sigmoid gives any number of tags. The "
    "default is softmax, unless the network's last layer or its configuration calls for a sigmoid.",
)
@click.option(
    "--calibrate",
    type=click.Path(exists=True, path_type=Path),
    metavar="IMAGE_DIR",
    help="Add an int8 variant, which is calibrated and checked on these images. Give a folder, or "
    "a CSV file of paths and labels, with at least 116 images.",
)
@click.option(
    "--draft",
    metavar="SMALL",
    help="Add a draft network for --precision fastest. It is a small network with the same "
    "classes, which answers when it is confident. Give a bundle or a zoo name. Needs --calibrate.",
)
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="The share of images on which int8 must give the same top-1 class as FP32. A draft has "
    "to meet it too. The default is 0.95.",
)
@click.option(
    "--min-speedup",
    type=click.FloatRange(0),
    metavar="FACTOR",
    help="Keep int8 and the draft only if each gives this speed-up on this machine. The default "
    "is 1.05 with --calibrate, and otherwise 0.",
)
@click.option(
    "--min-top1",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="Fail unless FP32 reaches this top-1 accuracy on the labeled images of --calibrate.",
)
@click.option("--force", is_flag=True, help="Replace a bundle that is already in DIR.")
def export(
    model: str,
    out: Path,
    name: str | None,
    weights: Path | None,
    weights_key: str | None,
    labels: Path | None,
    calibrate: Path | None,
    draft: str | None,
    head: Literal["softmax", "sigmoid"] | None,
    min_agreement: float | None,
    min_speedup: float | None,
    min_top1: float | None,
    force: bool,
    **preprocessing: Any,
) -> None:
    """Export a classifier as a checked bundle.

    \b
    MODEL is one of:
      a zoo name       lenet5, alexnet, vgg16, resnet18, resnet50,
                       mobilenet_v2 or efficientnet_b0
      timm:NAME        any of timm's models
      torchvision:NAME one of torchvision's classifiers
      hf:OWNER/NAME    a transformers model on the Hugging Face Hub
      FOLDER           a transformers model saved by save_pretrained
      MODULE:FACTORY   your own function that returns an nn.Module
      FILE.pt2         a program saved by torch.export.save
      FILE.onnx        a classifier in ONNX format
    """
    if min_agreement is not None and not calibrate:
        raise click.UsageError("--min-agreement needs --calibrate.")
    if weights_key and not weights:
        raise click.UsageError("--weights-key needs --weights.")
    if preprocessing["pixel_max"] != 1 and not (preprocessing["mean"] and preprocessing["std"]):
        raise click.UsageError("--pixel-max needs --mean and --std.")
    spec = parse_model(model)
    require("cpu", spec.extra)
    from convserve_models.export import export_bundle
    from convserve_models.export.class_order import with_trained_order
    from convserve_models.export.classifier import SourceOptions
    from convserve_models.export.destination import check_destination
    from convserve_models.export.preprocessing import PreprocessingOptions
    from convserve_models.export.sources import load_classifier

    check_destination(out, force)  # Fail early, before a possibly long download.
    options = SourceOptions(
        weights=weights,
        weights_key=weights_key or "",
        labels=read_class_names(labels) if labels else None,
        preprocessing=PreprocessingOptions(**preprocessing),
    )
    progress = TerminalProgress()
    classifier = load_classifier(spec, options, progress)
    if labels and labels.is_dir():
        classifier = with_trained_order(classifier, labels, progress)
    export_bundle(
        classifier,
        out,
        progress,
        name=spec.name if name is None else name,
        calibrate=calibrate,
        draft=draft,
        head=head,
        min_agreement=min_agreement,
        min_speedup=min_speedup,
        min_top1=min_top1,
        needs_int8=True,
        replace=force,
    )
