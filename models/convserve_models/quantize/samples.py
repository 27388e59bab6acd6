"""Splitting a folder of images into those that calibrate and those that judge."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convserve_models.errors import ImageError, ModelError
from convserve_models.imaging import Pixels, prepare
from convserve_models.manifest import Preprocessing
from convserve_models.progress import Progress
from convserve_models.quantize.gate import LEAST_CORRECT, Classes
from convserve_proto.datasets import LABELS_FILE, labelled_images

MIN_CALIBRATION, MAX_CALIBRATION = 16, 64
MIN_HELD_OUT, MAX_HELD_OUT = 100, 1000
_BY_AGREEMENT = "int8 is judged by its agreement with FP32."


class Sample(NamedTuple):
    path: Path
    label: int | None
    recipe: Preprocessing

    def pixels(self) -> Pixels:
        """Decoded anew at each use, which keeps memory flat."""
        return prepare(self.path.read_bytes(), self.recipe)


@dataclass(frozen=True)
class Samples:
    calibration: list[Sample]
    held_out: list[Sample]
    labelled_by_folder: bool

    def labels(self, fp32: Classes, progress: Progress) -> list[int | None]:
        """Of the held-out images. Folders may bear the names of classes by chance."""
        labels = [sample.label for sample in self.held_out]
        right = int((fp32 == np.array(labels)).sum())
        if self.labelled_by_folder and right < max(LEAST_CORRECT, len(labels) / 2):
            progress.say(
                f"FP32 puts only {right} of {len(labels)} images in the class of their folder. "
                f"Check the preprocessing and the order of the labels. {_BY_AGREEMENT}"
            )
            return [None] * len(labels)
        return labels


def split_samples(
    folder: Path, recipe: Preprocessing, classes: Sequence[str], progress: Progress
) -> Samples:
    """A seeded random split. Copies count once, so that none is on both sides."""
    # A name wins over a number, for models whose classes are named by other numbers.
    indices = {str(n): n for n in range(len(classes))} | {c: n for n, c in enumerate(classes)}
    images, by_file = labelled_images(folder, classes), (folder / LABELS_FILE).exists()
    by_folder = not by_file and images[0][1] is not None
    if not (by_file or by_folder) and all(path.parent != folder for path, _ in images):
        progress.say(f"Not every subfolder of {folder} is named after a class. {_BY_AGREEMENT}")
    candidates = []
    for path, label in images:
        if label is not None and label not in indices:
            raise ModelError(
                f"{folder / LABELS_FILE} has the label {label!r}, which is neither one of the "
                f"model's labels nor a class number from 0 to {len(classes) - 1}."
            )
        candidates.append(Sample(path, None if label is None else indices[label], recipe))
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
    return Samples(samples[:calibrating], samples[calibrating:], by_folder)
