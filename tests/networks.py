"""A tiny network whose answers are known, and exporting such networks."""

import torch

from convserve_models.export import export_bundle
from convserve_models.export.classifier import Classifier
from convserve_models.export.pytorch import TorchNetwork
from convserve_models.manifest import Preprocessing, Source
from convserve_models.progress import Progress

SHADES = 64
SHADE_RECIPE = Preprocessing(
    height=16,
    width=16,
    channels=3,
    fit="squash",
    interpolation="bilinear",
    mean=(0.0, 0.0, 0.0),
    std=(1.0, 1.0, 1.0),
)


def shade_network():
    """Its class is the mean of the red channel, in 64 steps."""
    red, classes = torch.nn.Conv2d(3, 4, 1, bias=False), torch.nn.Linear(4, SHADES)
    centres = torch.arange(SHADES) + 0.5
    with torch.no_grad():
        red.weight.zero_()[0, 0] = 255 / 4
        classes.weight.zero_()[:, 0] = 2 * centres  # -(x - c)**2, less the x**2 common to all.
        classes.bias.copy_(-(centres**2))
    pool = torch.nn.AdaptiveAvgPool2d(1)
    return torch.nn.Sequential(red, torch.nn.ReLU(), pool, torch.nn.Flatten(), classes)


def export_network(network, out, *, classes=SHADES, recipe=SHADE_RECIPE, name="shades", **options):
    source = Source(architecture="test", weights="test", weights_sha256="", licence="none")
    labels = [f"shade {n}" for n in range(classes)]
    classifier = Classifier(TorchNetwork(network), recipe, labels, source)
    # int8 is kept whatever its speed, so that no test depends on timing.
    options = {"progress": Progress(), "min_speedup": 0} | options
    return export_bundle(classifier, out, name=name, **options)


class Recorded(Progress):
    text = ""

    def say(self, message):
        self.text += message + "\n"
