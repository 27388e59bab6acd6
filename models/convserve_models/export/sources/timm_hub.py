"""A timm architecture, with timm's pretrained weights or the user's."""

from typing import Any

import msgspec
import timm
from timm.data.config import resolve_data_config
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from torch import nn

from convserve_models.causes import summary
from convserve_models.checkpoint import read_checkpoint
from convserve_models.errors import ModelError
from convserve_models.export.classifier import NOT_STATED, Classifier, Request, own_source
from convserve_models.export.preprocessing import as_options
from convserve_models.export.pytorch import TorchNetwork
from convserve_models.loading import count_classes, find_state, load_state
from convserve_models.manifest import Preprocessing, Source
from convserve_models.progress import Progress


def timm_classifier(name: str, request: Request, progress: Progress) -> Classifier:
    """Only timm's own weights get its preprocessing and labels."""
    title = f"timm:{name}"

    def create(classes: int | None = None) -> nn.Module:
        try:
            return timm.create_model(
                name,
                pretrained=not request.weights,
                num_classes=classes,
                in_chans=request.preprocessing.channels,
                exportable=True,
            )
        except Exception as error:  # An unknown name and a failed download come in many types.
            raise ModelError(
                f"timm can't make {name!r}: {summary(error)}. Check the name against "
                "timm.list_pretrained(), and the network."
            ) from error

    module = create()
    config: dict[str, Any] = getattr(module, "pretrained_cfg", {})
    known = _preprocessing(config)
    if not request.weights:
        network = TorchNetwork(module)
        origin = config.get("hf_hub_id")
        source = Source(
            architecture=title,
            weights=f"https://huggingface.co/{origin}" if origin else config.get("url", name),
            weights_sha256=network.checksum(),
            licence=config.get("license") or NOT_STATED,
        )
        hint = "timm resizes for it in a way that convserve does not."
        recipe = request.preprocessing.resolve(known, title, hint)
        return request.classifier(network, recipe, source, _labels(config))

    checkpoint = read_checkpoint(request.weights, request.weights_key)
    state = find_state(checkpoint, module, title, progress)
    network = TorchNetwork(load_state(create(count_classes(state, create)), state, title))
    hint = f"timm's own weights take {as_options(known)}." if known else ""
    recipe = request.preprocessing.resolve(None, str(request.weights), hint)
    return request.classifier(network, recipe, own_source(title, request.weights))


def _preprocessing(config: dict[str, Any]) -> Preprocessing | None:
    """timm's transform for evaluation, if a bundle can describe it exactly."""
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
        return list(names)
    if subset := infer_imagenet_subset(config):
        return list(ImageNetInfo(subset).label_descriptions())
    return None
