"""Finds the preprocessing that matches another library's transform, by running it on test images.

The transform's settings are not read, since they mean different things in each of its classes.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging import normalised, prepare
from convserve_models.inference.session import Floats
from convserve_proto import RawImage

# These give both odd and even crop margins, which reveals how the crop's offset is rounded.
_SIZES = ((601, 403), (410, 555), (523, 400), (400, 437), (647, 431), (450, 450))
# The allowed mean difference, out of 255. Another filter or crop gives several times this.
_MAX_MEAN_LEVELS = 0.5


def observe_preprocessing(
    transform: Callable[[Image.Image], Floats],
) -> tuple[Preprocessing, bool] | None:
    """Returns the preprocessing and whether it is BGR, or None if nothing matches.

    `transform` must return [channels, height, width].
    """
    black, white, red = (
        transform(Image.new("RGB", _SIZES[0], color)) for color in ("black", "white", "red")
    )
    if black.ndim != 3 or len(black) != 3:
        return None
    bgr = bool(red[0].mean() == black[0].mean())
    order = slice(None, None, -1 if bgr else 1)
    low, high = (each[order, 0, 0].astype(float) for each in (black, white))
    fixed = {
        "height": black.shape[1],
        "width": black.shape[2],
        "channels": 3,
        "mean": [float(f"{value:.5g}") + 0 for value in low / (low - high)],
        "std": [float(f"{value:.5g}") for value in 1 / (high - low)],
    }
    noise = np.random.default_rng(0)
    images = [noise.integers(0, 256, (height, width, 3), np.uint8) for width, height in _SIZES]
    expected = [transform(Image.fromarray(image))[order] for image in images]
    if any(each.shape != black.shape for each in expected):
        return None

    def reproduces(recipe: Preprocessing) -> bool:
        for image, theirs in zip(images, expected, strict=True):
            pixels = prepare(RawImage(len(image), len(image[0]), 3, image.tobytes()), recipe)
            gap = np.abs(normalised(pixels[np.newaxis], recipe)[0] - theirs).mean(axis=(1, 2))
            if not (gap * recipe.std * 255).max() <= _MAX_MEAN_LEVELS:
                return False
        return True

    recipes = (
        msgspec.convert(fixed | geometry | {"interpolation": filter}, Preprocessing)
        for geometry in _geometries(max(black.shape[1:]))
        for filter in ("bilinear", "bicubic")
    )
    return next(((recipe, bgr) for recipe in recipes if reproduces(recipe)), None)


def _geometries(side: int) -> Iterator[dict[str, Any]]:
    yield {"fit": "squash"}
    for shorter, rounding in itertools.product(range(side, side * 3 // 2), ("down", "nearest")):
        yield {"fit": "crop", "shorter_side": shorter, "crop_rounding": rounding}
