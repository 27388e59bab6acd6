"""Making a digit as people supply it look like one of MNIST's.

MNIST's digits are light on black, scaled to fit a 20-pixel box, and centered by mass. Training
goes through this code too, so a change here calls for new LeNet-5 weights.

Digits are so small that calling numpy costs more than its work, so each step takes a whole stack
of pictures of one size, as [pictures, rows, columns].
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging.picture import Pixels
from convserve_models.imaging.view import View, whole_view

Array = NDArray[Any]

_WORKING_SIDE = 512  # Larger pictures are first scaled down to this.
_BOX_SHARE = 20 / 32  # Of the frame's side.
_INK_THRESHOLD = 0.25  # Of the strongest ink. Less is paper grain or compression noise.
_SPECK_SHARE = 0.04  # A separate mark with less of the ink than this is dirt.
_PHOTO_SIDE = 64  # Smaller images have too little paper to model its lighting.


def page_view(width: int, height: int) -> View:
    """The whole picture, small enough to search for the digit."""
    scale = min(1, _WORKING_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return whole_view(width, height, *size, "bilinear")


def frame_digits(pages: Sequence[Pixels], recipe: Preprocessing) -> Pixels:
    frames = np.empty((len(pages), *recipe.shape), np.uint8)
    by_shape = defaultdict(list)
    for number, page in enumerate(pages):
        by_shape[page.shape].append(number)
    for numbers in by_shape.values():
        gray = np.array([pages[number] for number in numbers], np.float32)[..., 0]
        frames[numbers, ..., 0] = _frame(gray, recipe.height, recipe.width)
    return frames


def _frame(gray: Array, height: int, width: int) -> Array:
    ink = _ink(gray)
    solid = (ink > _INK_THRESHOLD * _peaks(ink)).astype(np.float32)
    (top, rows), (left, columns) = _extent(_row_sums(solid)), _extent(_column_sums(solid))
    box = round(min(height, width) * _BOX_SHARE)
    scale = box / np.maximum(rows, columns)
    down, new_rows = _resampler(top, rows, scale, ink.shape[1], box)
    across, new_columns = _resampler(left, columns, scale, ink.shape[2], box)
    digits = down @ ink @ across.mT
    # Scaling down fades a thin pen's strokes, so the contrast is restored afterwards.
    digits *= 255 / np.maximum(_peaks(digits), 1)

    frames = np.zeros((len(gray), height + box, width + box), np.uint8)
    boxes = np.lib.stride_tricks.sliding_window_view(frames, (box, box), (1, 2), writeable=True)
    tops = _centered(_row_sums(digits), new_rows, height)
    lefts = _centered(_column_sums(digits), new_columns, width)
    boxes[np.arange(len(gray)), tops, lefts] = digits + 0.5
    return frames[:, :height, :width]


def _peaks(stack: Array) -> Array:
    return np.asarray(stack.max(axis=(1, 2), keepdims=True))


def _row_sums(stack: Array) -> Array:
    return stack @ np.ones(stack.shape[2], np.float32)  # Several times quicker than sum().


def _column_sums(stack: Array) -> Array:
    return np.ones(stack.shape[1], np.float32) @ stack


def _ink(gray: Array) -> Array:
    """How far each pixel stands out from the paper, whichever of the two is the lighter."""
    border = np.sort(np.concatenate([gray[:, 0], gray[:, -1], gray[..., 0], gray[..., -1]], axis=1))
    middle = border.shape[1] // 2
    contrast = gray - ((border[:, middle - 1] + border[:, middle]) / 2).reshape(-1, 1, 1)
    if min(gray.shape[1:]) >= _PHOTO_SIDE:
        contrast -= [_shading(page) for page in contrast]
    contrast *= np.copysign(1, _peaks(contrast) - _peaks(-contrast))
    return np.asarray(np.maximum(contrast, 0))


def _shading(page: Array) -> Array:
    """Uneven light on one page: a quadratic surface, fitted with the ink left out."""
    height, width = page.shape
    rows = np.vander(np.linspace(-1, 1, height), 3)
    columns = np.vander(np.linspace(-1, 1, width), 3)
    down, across = height // 32, width // 32
    terms = np.kron(rows[::down], columns[::across])
    samples = page[::down, ::across].ravel()
    weights: Array = np.zeros(9)
    for _ in range(5):
        misfit = np.abs(samples - terms @ weights)
        paper = misfit <= 3 * np.quantile(misfit, 0.4)
        weights = np.linalg.lstsq(terms[paper], samples[paper])[0]
    return rows @ weights.reshape(3, 3) @ columns.T


def _extent(profiles: Array) -> tuple[Array, Array]:
    """The start and length, along one axis, of the ink without the specks on either side."""
    blank, running = profiles == 0, profiles.cumsum(axis=1)
    total = running[:, -1:]
    # A mark is the ink between two blank lines, so its mass is the running sum's rise between them.
    before = np.maximum.accumulate(running * blank, axis=1)
    after = np.minimum.accumulate(np.where(blank, running, total)[:, ::-1], axis=1)[:, ::-1]
    masses = after - before
    kept = masses >= np.minimum(_SPECK_SHARE * total, masses.max(axis=1, keepdims=True))
    start = kept.argmax(axis=1)
    return start, profiles.shape[1] - kept[:, ::-1].argmax(axis=1) - start


def _resampler(
    start: Array, length: Array, scale: Array, side: int, box: int
) -> tuple[Array, Array]:
    """Matrices [pictures, box, side] that crop one axis and scale it, and the scaled lengths.

    The filter is the antialiased bilinear one. Rows past the scaled length are zero.
    """
    size = np.maximum(np.rint(length * scale), 1).astype(np.intp)
    first, count, outputs = np.array([start, length, size], np.float32).reshape(3, -1, 1, 1)
    targets = np.arange(box, dtype=np.float32)[:, np.newaxis] + 0.5
    sources = np.arange(side, dtype=np.float32) + 0.5 - first
    step = count / outputs
    reach = np.maximum(step, 1)
    sources = np.where((sources > 0) & (sources < count), sources, np.inf)
    weights = np.maximum(reach - np.abs(sources - targets * step), 0)
    weights *= (targets < outputs) / np.maximum(_row_sums(weights), 1e-6)[..., np.newaxis]
    return weights, size


def _centered(profiles: Array, lengths: Array, side: int) -> Array:
    """The offsets that put each profile's center of mass in the middle of the frame."""
    moments = (profiles * np.arange(profiles.shape[1])).sum(axis=1)
    centers = moments / np.maximum(profiles.sum(axis=1), 1)
    # The nudge settles a symmetric digit, which is half-way between two offsets, on one of them.
    offsets = np.rint((side - 1) / 2 + 1e-3 - centers).astype(np.intp)
    return np.asarray(np.minimum(np.maximum(offsets, 0), side - lengths))
