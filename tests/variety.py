"""A bundle of each kind that a GPU has to run, on seeded random weights."""

import functools

import timm
import torch

from convserve_models.export import export_module
from convserve_models.zoo import ZOO
from convserve_models.zoo.networks import build_network
from shades import export_shades

_TIMM = {
    "convnext": functools.partial(timm.create_model, "convnext_atto"),
    "transformer": functools.partial(timm.create_model, "vit_tiny_patch16_224", depth=2),
    "tagger": functools.partial(timm.create_model, "resnet10t", num_classes=5),
    "one-logit": functools.partial(timm.create_model, "resnet10t", num_classes=1),
}
KINDS = [*ZOO, *_TIMM, "onnx-file", "branching"]


class _Branching(torch.nn.Module):
    """No CUDA graph can hold a choice that is made as it runs."""

    def __init__(self):
        super().__init__()
        self.layer, self.classes = torch.nn.Conv2d(3, 8, 16, 16), torch.nn.Linear(8, 10)

    def forward(self, images):
        features = self.layer(images).mean((2, 3))
        return self.classes(torch.cond(features.max() > 1e3, torch.neg, torch.tanh, (features,)))


def export_kind(kind, folder):
    out = folder / kind
    torch.manual_seed(0)
    if kind in ZOO:
        recipe = ZOO[kind].preprocessing
        export_module(build_network(ZOO[kind], 10), out, name=kind, preprocess=recipe)
    elif kind in _TIMM:
        head = "sigmoid" if kind == "tagger" else None
        export_module(_TIMM[kind](), out, name=kind, preprocess="imagenet", head=head)
    elif kind == "branching":
        export_module(_Branching(), out, name=kind, preprocess="imagenet")
    else:
        export_shades(out)
    return out
