"""Translates timm's layer names for the zoo's networks, where they differ from torchvision's."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from convserve_models.weights.loading import Translate
from convserve_models.zoo.networks import efficientnet, mobilenet

_VGG = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}


def _inverted_residuals(blocks: Sequence[int], excitation: Sequence[str]) -> Iterator[str]:
    """Yields timm's layer names in network order. The first stage has no expansion layer."""
    narrow = ["conv_dw", "bn1", *excitation, "conv_pw", "bn2"]
    wide = ["conv_pw", "bn1", "conv_dw", "bn2", *excitation, "conv_pwl", "bn3"]
    yield from ("conv_stem", "bn1")
    for stage, count in enumerate(blocks):
        for block in range(count):
            yield from (f"blocks.{stage}.{block}.{name}" for name in (wide if stage else narrow))
    yield from ("conv_head", "bn2", "classifier")


_IN_ORDER = {
    "mobilenet_v2": [*_inverted_residuals([stage[-2] for stage in mobilenet.STAGES], [])],
    "efficientnet_b0": [
        *_inverted_residuals(
            [stage[-2] for stage in efficientnet.STAGES], ["se.conv_reduce", "se.conv_expand"]
        )
    ],
}


def from_timm(model: str, network: nn.Module) -> Translate:
    layers = _VGG if model == "vgg16" else {}
    if model in _IN_ORDER:
        ours = dict.fromkeys(key.rpartition(".")[0] for key in network.state_dict())
        layers = dict(zip(_IN_ORDER[model], ours, strict=True))

    def translate(key: str, tensor: Tensor) -> tuple[str, Tensor]:
        layer, _, kind = key.rpartition(".")
        if layer not in layers:
            return key, tensor
        # timm stores VGG's first two dense layers as convolutions.
        dense = layer in _VGG and tensor.ndim > 2
        return f"{layers[layer]}.{kind}", tensor.flatten(1) if dense else tensor

    return translate
