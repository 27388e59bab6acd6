"""Loads a timm architecture, with timm's pretrained weights or the user's."""

import dataclasses
from pathlib import Path
from typing import Any

import msgspec
import timm
from timm.data.config import resolve_data_config
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from torch import nn

from convserve_models.bundle.manifest import Preprocessing, Provenance
from convserve_models.errors import ModelError, summary
from convserve_models.export.classifier import NOT_STATED, Classifier, SourceOptions, own_source
from convserve_models.export.preprocessing import as_options
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import read_checkpoint
from convserve_models.weights.loading import build_and_load
from convserve_proto.files.class_names import names_in


def timm_classifier(name: str, options: SourceOptions, progress: Progress) -> Classifier:
    """timm's preprocessing and labels apply only to its own weights, never to the user's."""
    title = f"timm:{name}"

    def create(classes: int | None = None) -> nn.Module:
        try:
            return timm.create_model(
                name,
                pretrained=not options.weights,
                num_classes=classes,
                in_chans=options.preprocessing.channels,
                exportable=True,
            )
        except Exception as error:  # Unknown names and failed downloads raise many error types.
            raise ModelError(
                f"timm can't create {name!r}: {summary(error)}. Check the name against "
                "timm.list_pretrained(), and check your network connection."
            ) from error

    module = create()
    config: dict[str, Any] = getattr(module, "pretrained_cfg", {})
    known = _preprocessing(config)
    if not options.weights:
        network = TorchNetwork(module)
        origin = config.get("hf_hub_id")
        source = Provenance(
            architecture=title,
            weights=f"https://huggingface.co/{origin}" if origin else config.get("url", name),
            weights_sha256=network.checksum(),
            licence=config.get("license") or NOT_STATED,
        )
        hint = "timm resizes this model's images in a way that convserve does not support."
        recipe = options.preprocessing.resolve(known, title, hint)
        return options.classifier(network, recipe, source, _labels(config))

    checkpoint = read_checkpoint(options.weights, options.weights_key)
    network = TorchNetwork(build_and_load(checkpoint, create, title, progress))
    hint = f"timm's own weights use {as_options(known)}." if known else ""
    recipe = options.preprocessing.resolve(None, str(options.weights), hint)
    classifier = options.classifier(network, recipe, own_source(title, options.weights))
    return dataclasses.replace(classifier, from_timm=True)


def _preprocessing(config: dict[str, Any]) -> Preprocessing | None:
    """Returns timm's evaluation transform, or None if a bundle can't describe it exactly."""
    data = resolve_data_config(pretrained_cfg=config)  # type: ignore[no-untyped-call]
    channels, height, width = data["input_size"]
    resized = int(height / data["crop_pct"])
    if data["crop_mode"] == "center" and height == width:
        geometry = {"fit": "crop", "shorter_side": resized}
    elif data["crop_mode"] == "squash" and resized == height:
        geometry = {"fit": "squash"}
    else:
        return None
    shape = {"height": height, "width": width, "channels": channels}
    try:
        return msgspec.convert(data | shape | geometry, Preprocessing)
    except msgspec.ValidationError:
        return None


def _labels(config: dict[str, Any]) -> list[str] | None:
    if names := config.get("label_names"):
        return names_in(names, Path("timm's configuration"))
    if subset := infer_imagenet_subset(config):
        return list(ImageNetInfo(subset).label_descriptions())
    return None
