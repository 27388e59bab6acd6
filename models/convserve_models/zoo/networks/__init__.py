"""The zoo's networks. They name their parameters as torchvision does, so its checkpoints load."""

import importlib

from torch import nn

from convserve_models.zoo import ZooModel


def build_network(model: ZooModel, classes: int) -> nn.Module:
    module, _, name = model.network.partition(":")
    network: nn.Module = getattr(importlib.import_module(f"{__name__}.{module}"), name)(classes)
    return network
