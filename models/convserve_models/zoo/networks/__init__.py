"""The zoo's networks. Their parameters have torchvision's names, so that its checkpoints load."""

import importlib

from torch import nn

from convserve_models.zoo import ZooModel


def build_network(model: ZooModel, classes: int, channels: int | None = None) -> nn.Module:
    """If `channels` is given, the first layer is changed to take that many input channels."""
    module, _, name = model.network.partition(":")
    network: nn.Module = getattr(importlib.import_module(f"{__name__}.{module}"), name)(classes)
    first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if channels and channels != first.in_channels:
        first.in_channels = channels
        first.weight = nn.Parameter(
            first.weight.new_empty(len(first.weight), channels, *first.kernel_size)
        )
        first.reset_parameters()
    return network
