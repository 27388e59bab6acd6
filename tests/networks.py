"""Exporting small PyTorch networks."""

import torch

from convserve_models.bundle.manifest import Provenance
from convserve_models.export import export_bundle
from convserve_models.export.classifier import Classifier
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.progress import Progress
from shades import SHADE_RECIPE, SHADES, shade_weights


def shade_network():
    """The model of `shades`, as a module."""
    red, classes = torch.nn.Conv2d(3, 4, 1, bias=False), torch.nn.Linear(4, SHADES)
    red.weight.data, classes.weight.data, classes.bias.data = map(torch.tensor, shade_weights())
    pool = torch.nn.AdaptiveAvgPool2d(1)
    return torch.nn.Sequential(red, torch.nn.ReLU(), pool, torch.nn.Flatten(), classes)


def export_network(network, out, *, classes=SHADES, recipe=SHADE_RECIPE, name="shades", **options):
    source = Provenance(architecture="test", weights="test", weights_sha256="", licence="none")
    labels = [f"shade {n}" for n in range(classes)]
    classifier = Classifier(TorchNetwork(network), recipe, labels, source)
    # int8 is kept whatever its speed, so that no test depends on timing.
    options = {"progress": Progress(), "min_speedup": 0} | options
    return export_bundle(classifier, out, name=name, **options)
