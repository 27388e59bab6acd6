"""Loads a network that the user's own code builds."""

import dataclasses
import pkgutil
import sys
from pathlib import Path

from torch import nn

from convserve_models.bundle.manifest import Preprocessing, Provenance
from convserve_models.errors import ModelError, summary
from convserve_models.export.classifier import NOT_STATED, Classifier, SourceOptions, own_source
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import read_checkpoint
from convserve_models.weights.loading import find_state, load_state


def factory_classifier(factory: str, options: SourceOptions, progress: Progress) -> Classifier:
    """`factory` is "package.module:function", or "folder/file.py:function"."""
    place, _, function = factory.rpartition(":")
    file = Path(place) if place.endswith(".py") else None
    title = f"{file.stem if file else place}:{function}"
    recipe = options.preprocessing.resolve(None, title)
    sys.path.insert(0, str(file.parent.resolve() if file else Path.cwd()))
    try:
        module = pkgutil.resolve_name(title)()
    except Exception as error:  # The user's code may raise anything.
        raise ModelError(
            f"{factory} failed with {type(error).__name__}: {summary(error)}. It must be a "
            "function or class that takes no arguments, in a module in the working folder or on "
            "Python's path."
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(f"{factory} must return an nn.Module, not a {type(module).__name__}.")
    from_timm = hasattr(module, "pretrained_cfg")
    if not options.weights:
        progress.say(f"No --weights was given, so using the weights that {title} sets.")
        classifier = module_classifier(module, recipe, options, title)
        return dataclasses.replace(classifier, from_timm=from_timm)

    checkpoint = read_checkpoint(options.weights, options.weights_key)
    load_state(module, find_state(checkpoint, module, title, progress), title)
    classifier = options.classifier(
        TorchNetwork(module), recipe, own_source(title, options.weights)
    )
    return dataclasses.replace(classifier, from_timm=from_timm or checkpoint.from_timm)


def module_classifier(
    module: nn.Module, recipe: Preprocessing, options: SourceOptions, title: str
) -> Classifier:
    network = TorchNetwork(module)
    source = Provenance(
        architecture=title, weights=title, weights_sha256=network.checksum(), licence=NOT_STATED
    )
    return options.classifier(network, recipe, source)
