"""Splitting a folder of images into those that calibrate and those that judge."""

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
_BY_AGREEMENT = "int8 is judged by its agreement with FP32."


class Sample(NamedTuple):
    path: Path
    label: Labels | None
    recipe: Preprocessing

    def pixels(self) -> Pixels:
        """Decoded anew at each use, which keeps memory flat."""
        return prepare(self.path.read_bytes(), self.recipe)


@dataclass(frozen=True)
class Samples:
    calibration: list[Sample]
    held_out: list[Sample]
    labels: Labels | None  # Of the held-out images.

    def check_top1(
        self, head: Head, fp32: Outputs, least: float | None, progress: Progress
    ) -> None:
        """Stops a network that is wrong already in FP32, as it is with the wrong preprocessing."""
        if self.labels is None:
            return
        right, images = int(head.correct(fp32, self.labels).sum()), len(self.labels)
        low, high = share_interval(right, images)
        found = (
            f"FP32 gets {right} of {images} labelled images right ({right / images:.1%}; 95% "
            f"interval: {low:.1%} to {high:.1%})"
        )
        advice = (
            "Nothing was written. Check the preprocessing, the head, and the order of the labels"
        )
        if least is not None and right / images < least:
            raise ModelError(f"{found}, under the --min-top1 of {least:.1%}. {advice}.")
        commonest = int(np.unique(self.labels, axis=0, return_counts=True)[1].max())
        # On images of one class, nothing can beat naming it.
        if least is None and right <= (commonest if commonest < images else images / 2):
            raise ModelError(
                f"{found}, and always naming the commonest class would get {commonest}. {advice}. "
                "To export it all the same, add --min-top1 0."
            )
        progress.say(f"{found}.")


def split_samples(
    folder: Path, recipe: Preprocessing, classes: Sequence[str], head: Head, progress: Progress
) -> Samples:
    """A seeded random split. Copies count once, so that none is on both sides."""
    images = read_image_set(folder)
    labels: Labels | list[None] = [None] * len(images.paths)
    try:
        labels = head.labels(images, classes)
    except DatasetError as error:
        if images.label_file:
            raise
        if any(images.labels):
            progress.say(f"{error} As it is, {_BY_AGREEMENT}")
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
