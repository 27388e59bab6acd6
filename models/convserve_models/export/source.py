"""What is to be exported: a network, with the preprocessing and labels of its weights."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from convserve_models.bundle import sha256_of
from convserve_models.checkpoint import read_checkpoint
from convserve_models.errors import ModelError
from convserve_models.manifest import Preprocessing, Source
from convserve_models.presets import PRESETS
from convserve_models.zoo import zoo_model
from convserve_models.zoo.weights import fetch_published, load_network
from convserve_proto.datasets import read_labels


@dataclass(frozen=True)
class Classifier:
    network: nn.Module
    preprocessing: Preprocessing
    labels: list[str]
    source: Source
    int8_recipe_file: Path | None = None  # Made for these very weights and this preprocessing.


def zoo_classifier(
    name: str, weights: Path | None = None, labels: Path | None = None, preset: str | None = None
) -> Classifier:
    """Only the published weights, known by their checksum, get the zoo's own data."""
    model = zoo_model(name)
    names = read_labels(labels) if labels else None
    path = weights or fetch_published(model)
    checksum = sha256_of(path) if weights else model.sha256
    published = checksum == model.sha256
    checkpoint, stored_preset = read_checkpoint(path)
    network, classes = load_network(model, checkpoint)

    preset = preset or stored_preset
    preprocessing = model.preprocessing if published and not preset else PRESETS.get(preset or "")
    takes = model.preprocessing.shape
    if preprocessing is None or preprocessing.shape != takes:
        fitting = [key for key, recipe in PRESETS.items() if recipe.shape == takes]
        cause = (
            f"{name} can't take the preprocessing {preset!r}."
            if preset
            else f"{path} is not {name}'s published weights, so its preprocessing is not known."
        )
        raise ModelError(
            f"{cause} Say how it was trained with --preprocess {' or '.join(fitting)}."
        )

    if names is None:
        names = model.labels if published else [str(index) for index in range(classes)]
    if len(names) != classes:
        raise ModelError(
            f"{labels} has {len(names)} labels, and the network has {classes} classes. It needs "
            "one name on each line, in class order."
        )

    source = Source(
        architecture=name,
        weights=str(model.weights)
        if published and not isinstance(model.weights, Path)
        else path.name,
        weights_sha256=checksum,
        licence=model.licence if published else "not stated",
    )
    calibrated = (
        published and preprocessing == model.preprocessing and model.int8_recipe_file.exists()
    )
    return Classifier(
        network, preprocessing, names, source, model.int8_recipe_file if calibrated else None
    )
