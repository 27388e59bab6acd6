"""Making a digit as people supply it look like one of MNIST's.

MNIST's digits are light on black, scaled to fit a 20-pixel box, and centred by mass. Training
goes through this code too, so a change here calls for new LeNet-5 weights.
"""

import numpy as np
from numpy.typing import NDArray

from convserve_models.imaging.picture import Pixels
from convserve_models.imaging.view import View, resample, whole_view
from convserve_models.manifest import Preprocessing

Plane = NDArray[np.float32]

_WORKING_SIDE = 512  # Larger pictures are first scaled down to this.
_BOX_SHARE = 20 / 32  # Of the frame's side.
_INK_THRESHOLD = 0.25  # Of the strongest ink. Less is paper grain or compression noise.
_SPECK_SHARE = 0.04  # A separate mark with less of the ink than this is dirt.
_PHOTO_SIDE = 64  # Smaller images have too little paper to model its lighting.


def digit_view(width: int, height: int) -> View:
    return _fitted(width, height, min(_WORKING_SIDE, max(width, height)), "bilinear")


def frame_digit(pixels: Pixels, recipe: Preprocessing) -> Pixels:
    frame = np.zeros(recipe.shape, np.uint8)
    ink = _ink(pixels[..., 0].astype(np.float32))
    if (peak := ink.max()) < 1:
        return frame
    solid = ink > _INK_THRESHOLD * peak
    ink = ink[_extent(solid.sum(axis=1)), _extent(solid.sum(axis=0))]

    box = round(min(recipe.height, recipe.width) * _BOX_SHARE)
    view = _fitted(ink.shape[1], ink.shape[0], box, recipe.interpolation)
    small = resample(_full_contrast(ink)[..., np.newaxis], view)
    # Scaling down fades a thin pen's strokes, so the contrast is restored afterwards.
    digit = _full_contrast(small[..., 0].astype(np.float32))

    top = _centred(digit.sum(axis=1), recipe.height)
    left = _centred(digit.sum(axis=0), recipe.width)
    frame[top : top + digit.shape[0], left : left + digit.shape[1], 0] = digit
    return frame


def _fitted(width: int, height: int, longer_side: int, interpolation: str) -> View:
    scale = longer_side / max(width, height)
    new_width, new_height = max(1, round(width * scale)), max(1, round(height * scale))
    return whole_view(width, height, new_width, new_height, interpolation)


def _ink(grey: Plane) -> Plane:
    """How far each pixel stands out from the paper, whichever of the two is the lighter."""
    border = np.sort(np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]))
    middle = len(border) // 2
    contrast = grey - (border[middle - 1] + border[middle]) / 2
    if min(grey.shape) >= _PHOTO_SIDE:
        contrast -= _shading(contrast)
    ink: Plane = np.maximum(contrast if contrast.max() >= -contrast.min() else -contrast, 0)
    return ink


def _shading(contrast: Plane) -> Plane:
    """Uneven light on the paper: a quadratic surface, fitted with the ink left out."""
    height, width = contrast.shape
    rows = np.vander(np.linspace(-1, 1, height), 3)
    columns = np.vander(np.linspace(-1, 1, width), 3)
    down, across = height // 32, width // 32
    terms = np.kron(rows[::down], columns[::across])
    samples = contrast[::down, ::across].ravel()
    weights = np.zeros(9)
    for _ in range(5):
        misfit = np.abs(samples - terms @ weights)
        paper = misfit <= 3 * np.quantile(misfit, 0.4)
        weights = np.linalg.lstsq(terms[paper], samples[paper])[0]
    surface: Plane = (rows @ weights.reshape(3, 3) @ columns.T).astype(np.float32)
    return surface


def _extent(profile: NDArray[np.int64]) -> slice:
    """The stretch of one axis that holds the ink, without the specks on either side."""
    inked = np.flatnonzero(profile)
    if inked[-1] - inked[0] >= len(inked):
        marks = np.split(inked, np.flatnonzero(np.diff(inked) > 1) + 1)
        masses = [profile[mark].sum() for mark in marks]
        least = min(_SPECK_SHARE * sum(masses), max(masses))
        inked = np.concatenate([m for m, mass in zip(marks, masses, strict=True) if mass >= least])
    return slice(inked[0], inked[-1] + 1)


def _full_contrast(ink: Plane) -> Pixels:
    scaled: Pixels = (ink * (255 / max(ink.max(), 1)) + 0.5).astype(np.uint8)
    return scaled


def _centred(profile: NDArray[np.uint64], side: int) -> int:
    """The offset that puts the profile's centre of mass in the middle of the frame."""
    centre = float(profile @ np.arange(len(profile))) / max(int(profile.sum()), 1)
    return min(max(round((side - 1) / 2 - centre), 0), side - len(profile))
