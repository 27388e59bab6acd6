"""Loads a torchvision architecture, with its published weights or the user's."""

import warnings

import torchvision
from torch import nn

from convserve_models.bundle.manifest import Preprocessing, Provenance
from convserve_models.errors import ModelError, summary
from convserve_models.export.classifier import NOT_STATED, Classifier, SourceOptions, own_source
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import read_checkpoint
from convserve_models.weights.loading import build_and_load


def torchvision_classifier(name: str, options: SourceOptions, progress: Progress) -> Classifier:
    title = f"torchvision:{name}"
    if name not in torchvision.models.list_models(torchvision.models):
        raise ModelError(
            f"torchvision has no classifier {name!r}. Check it against "
            "torchvision.models.list_models(torchvision.models)."
        )
    if not options.weights:
        return _published(name, title, options, progress)
    if name in ("googlenet", "inception_v3"):
        raise ModelError(
            f"{title} transforms its input if it was fine-tuned from published weights, and a "
            "checkpoint does not record that. Export it as MODULE:FACTORY, with the "
            "transform_input setting that it was trained with."
        )
    recipe = options.preprocessing.resolve(None, str(options.weights))

    def create(classes: int) -> nn.Module:
        with warnings.catch_warnings(action="ignore"):  # It warns about weight initialization.
            network: nn.Module = torchvision.models.get_model(name, num_classes=classes)
        return network

    checkpoint = read_checkpoint(options.weights, options.weights_key)
    network = TorchNetwork(build_and_load(checkpoint, create, title, progress))
    return options.classifier(network, recipe, own_source(title, options.weights))


def _published(name: str, title: str, options: SourceOptions, progress: Progress) -> Classifier:
    weights = torchvision.models.get_model_weights(name).DEFAULT
    progress.say(f"No --weights was given, so using torchvision's {weights}.")
    try:
        network = TorchNetwork(torchvision.models.get_model(name, weights=weights, progress=False))
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"The weights could not be downloaded from {weights.url}: {summary(error)}. Check your "
            "network connection, or copy the file to this machine and give it as --weights."
        ) from error
    transform = weights.transforms()
    known = Preprocessing(
        height=transform.crop_size[0],
        width=transform.crop_size[0],
        channels=3,
        fit="crop",
        shorter_side=transform.resize_size[0],
        interpolation=transform.interpolation.value,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    source = Provenance(
        architecture=title,
        weights=weights.url,
        weights_sha256=network.checksum(),
        licence=NOT_STATED,
    )
    recipe = options.preprocessing.resolve(known, title)
    return options.classifier(network, recipe, source, weights.meta["categories"])
