"""Loads a zoo architecture, with its published weights or the user's."""

import dataclasses
from pathlib import Path

from convserve_models.bundle import sha256_of
from convserve_models.bundle.manifest import Provenance
from convserve_models.bundle.presets import PRESETS
from convserve_models.export.classifier import Classifier, SourceOptions, own_source
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import read_checkpoint
from convserve_models.weights.published import fetch_published, load_network
from convserve_models.zoo import zoo_model


def zoo_classifier(name: str, options: SourceOptions, progress: Progress) -> Classifier:
    """The zoo's preprocessing, labels and recipes apply only if the weights' checksum matches."""
    model = zoo_model(name)
    path = options.weights or fetch_published(model)
    checksum = sha256_of(path) if options.weights else model.sha256
    checkpoint = read_checkpoint(path, options.weights_key)
    channels = None if checksum == model.sha256 else options.preprocessing.channels
    network = TorchNetwork(load_network(model, checkpoint, progress, channels))
    if checksum != model.sha256:
        known = PRESETS.get(checkpoint.preset or "")
        recipe = options.preprocessing.resolve(known, str(path))
        classifier = options.classifier(network, recipe, own_source(name, path))
        return dataclasses.replace(classifier, from_timm=checkpoint.from_timm)

    recipe = options.preprocessing.resolve(model.preprocessing, name)
    origin = path.name if isinstance(model.weights, Path) else str(model.weights)
    source = Provenance(
        architecture=name, weights=origin, weights_sha256=checksum, licence=model.licence
    )
    classifier = options.classifier(network, recipe, source, model.labels)
    if recipe == model.preprocessing and not classifier.bgr and model.int8_recipe_file.exists():
        draft_file = model.draft_file if model.draft_file.exists() else None
        return dataclasses.replace(
            classifier, int8_recipe_file=model.int8_recipe_file, draft_file=draft_file
        )
    return classifier
