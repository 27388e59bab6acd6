"""Splits a set of images into those for calibration and those held out for the accuracy gate."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.errors import ImageError, ModelError
from convserve_models.imaging import Pixels, prepare
from convserve_models.inference.heads import Head, Labels
from convserve_models.inference.session import Outputs
from convserve_models.progress import Progress
from convserve_proto.files.errors import DatasetError
from convserve_proto.files.labelled import read_image_set
from convserve_proto.statistics import share_interval

MIN_CALIBRATION, MAX_CALIBRATION = 16, 64
MIN_HELD_OUT, MAX_HELD_OUT = 100, 1000


class Sample(NamedTuple):
    path: Path
    label: Labels | None
    recipe: Preprocessing

    def pixels(self) -> Pixels:
        """Decodes the file on every call, so that the images are never all in memory."""
        return prepare(self.path.read_bytes(), self.recipe)


@dataclass(frozen=True)
class Samples:
    calibration: list[Sample]
    held_out: list[Sample]
    labels: Labels | None  # The labels of the held-out images.

    def check_top1(
        self, head: Head, fp32: Outputs, min_top1: float | None, progress: Progress
    ) -> None:
        """Raises ModelError if even FP32 is inaccurate, as it is with the wrong preprocessing."""
        if self.labels is None:
            return
        images = len(self.labels)
        correct = int(head.correct(fp32, self.labels).sum())
        low, high = share_interval(correct, images)
        found = (
            f"FP32 classifies {correct} of {images} labeled images correctly "
            f"({correct / images:.1%}; 95% interval: {low:.1%} to {high:.1%})"
        )
        advice = (
            "Nothing was written. Check the preprocessing, the head, and the order of the labels"
        )
        if min_top1 is not None and correct / images < min_top1:
            raise ModelError(f"{found}, which is under the --min-top1 of {min_top1:.1%}. {advice}.")
        if min_top1 is None:
            largest_class = int(np.unique(self.labels, axis=0, return_counts=True)[1].max())
            # If all the images are of one class, no network can beat always predicting it.
            if correct <= (largest_class if largest_class < images else images / 2):
                raise ModelError(
                    f"{found}, and always predicting the most common class would get "
                    f"{largest_class} correct. {advice}. To export it anyway, add --min-top1 0."
                )
        progress.say(f"{found}.")


def split_samples(
    folder: Path, recipe: Preprocessing, classes: Sequence[str], head: Head, progress: Progress
) -> Samples:
    """Splits at random, with a fixed seed. Duplicates count once, so none is on both sides."""
    images = read_image_set(folder)
    labels: Labels | list[None] = [None] * len(images.paths)
    try:
        labels = head.labels(images, classes)
    except DatasetError as error:
        if images.label_file:
            raise
        if any(images.labels):
            progress.say(f"{error} Without labels, int8 is checked only for agreement with FP32.")
    candidates = [Sample(*pair, recipe) for pair in zip(images.paths, labels, strict=True)]
    random.Random(0).shuffle(candidates)

    distinct: dict[bytes, Sample] = {}
    for sample in candidates:
        try:
            distinct.setdefault(hashlib.sha256(sample.pixels().tobytes()).digest(), sample)
        except (ImageError, OSError) as error:
            progress.say(f"Skipping {sample.path}: {error}")
        if len(distinct) == MAX_CALIBRATION + MAX_HELD_OUT:
            break

    samples = list(distinct.values())
    calibrating = min(MAX_CALIBRATION, len(samples) - MIN_HELD_OUT)
    if calibrating < MIN_CALIBRATION:
        raise ModelError(
            f"{folder} has {len(samples)} different readable images. int8 needs at least "
            f"{MIN_CALIBRATION + MIN_HELD_OUT}: {MIN_CALIBRATION} to calibrate it and "
            f"{MIN_HELD_OUT} others to check it. Add images like those that you will serve."
        )
    held_out = samples[calibrating:]
    truth = None if held_out[0].label is None else np.array([each.label for each in held_out])
    return Samples(samples[:calibrating], held_out, truth)
