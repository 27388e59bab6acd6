"""One of torchvision's architectures, with the user's weights."""

import warnings

import torchvision
from torch import nn

from convserve_models.errors import ModelError
from convserve_models.export.classifier import Classifier, SourceOptions, own_source
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import read_checkpoint
from convserve_models.weights.loading import count_classes, find_state, load_state


def torchvision_classifier(name: str, options: SourceOptions, progress: Progress) -> Classifier:
    title = f"torchvision:{name}"
    if name not in torchvision.models.list_models(torchvision.models):
        raise ModelError(
            f"torchvision has no classifier {name!r}. Check it against "
            "torchvision.models.list_models(torchvision.models)."
        )
    if name in ("googlenet", "inception_v3"):
        raise ModelError(
            f"{title} changes its input if training began from published weights, and a checkpoint "
            "does not say so. Export it as MODULE:FACTORY, with the transform_input that it had."
        )
    if not options.weights:
        raise ModelError(f"{title} needs --weights. For published ones, use the zoo or timm:NAME.")
    recipe = options.preprocessing.resolve(None, str(options.weights))

    def create(classes: int) -> nn.Module:
        with warnings.catch_warnings(action="ignore"):  # They are about the initial weights.
            network: nn.Module = torchvision.models.get_model(name, num_classes=classes)
        return network

    checkpoint = read_checkpoint(options.weights, options.weights_key)
    state = find_state(checkpoint, create(2), title, progress)
    network = TorchNetwork(load_state(create(count_classes(state, create)), state, title))
    return options.classifier(network, recipe, own_source(title, options.weights))
