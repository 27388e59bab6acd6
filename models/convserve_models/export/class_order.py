"""Finds the order of an ImageFolder's classes, which timm and torchvision sort differently."""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from convserve_models.errors import ImageError, ModelError
from convserve_models.export.classifier import Classifier
from convserve_models.imaging import normalised, prepare
from convserve_models.progress import Progress
from convserve_proto.files.errors import DatasetError
from convserve_proto.files.images import find_images

_MAX_IMAGES = 60


def with_trained_order(classifier: Classifier, folder: Path, progress: Progress) -> Classifier:
    """Reorders the labels if the network learned timm's order.

    The classifier's labels must be the subfolders of `folder`, in torchvision's order.
    """
    usual = classifier.labels
    timms = sorted(usual, key=_timm_key)
    if not (moved := [name for name, other in zip(usual, timms, strict=True) if name != other]):
        return classifier
    answers = list(_answers(classifier, folder, moved))
    for_usual, for_timms = (
        sum(order[n] == name for name, n in answers) for order in (usual, timms)
    )
    most, least = max(for_usual, for_timms), min(for_usual, for_timms)
    if 2 * most > len(answers) and most > 2 * least:
        owner, order = ("timm", timms) if for_timms > for_usual else ("torchvision", usual)
        progress.say(
            f"timm and torchvision number the folders of {folder} differently. Using {owner}'s "
            f"order, in which the network classifies {most} of {len(answers)} images correctly, "
            f"against {least} in the other order."
        )
        return dataclasses.replace(classifier, labels=order)

    first = usual.index(moved[0])
    orders = (
        f"From class {first} on, timm has {', '.join(timms[first : first + 6])}, and torchvision "
        f"has {', '.join(usual[first : first + 6])}."
    )
    problem = (
        f"timm and torchvision number the folders of {folder} differently, and its images don't "
        f"show which order the network learned. {orders}"
    )
    if classifier.from_timm:
        raise ModelError(
            f"{problem} Check the preprocessing, or give --labels a file with one name on each "
            "line, in class order."
        )
    progress.say(
        f"{problem} Using torchvision's order. For a different one, give --labels a file of names."
    )
    return classifier


def _timm_key(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _answers(classifier: Classifier, folder: Path, names: list[str]) -> Iterator[tuple[str, int]]:
    """Runs a sample of the images, and yields each one's folder name and predicted class."""
    recipe = classifier.preprocessing
    names = names[:: math.ceil(len(names) / _MAX_IMAGES)]
    for name in names:
        try:
            for file in find_images(folder / name)[: _MAX_IMAGES // len(names)]:
                (image,) = normalised(prepare(Path(file).read_bytes(), recipe)[np.newaxis], recipe)
                yield name, int(classifier.scores(image).argmax())
        except (DatasetError, ImageError, OSError):
            continue  # The other folders may be enough to decide.
