"""Geometry: which part of a picture a network sees, and resampling only that part."""

from typing import NamedTuple

import numpy as np
from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging.picture import Picture, Pixels

# Pillow's filters under the resizer's names. Both libraries antialias.
_FILTERS = {"bilinear": FilterType.bilinear, "bicubic": FilterType.catmull_rom}
_PIXEL_TYPES = {1: PixelType.U8, 3: PixelType.U8x3}

# A JPEG is decoded at a reduced scale only while this much is left for the real filter to do.
_HEADROOM = 2


class Span(NamedTuple):
    """Along one axis, `length` source pixels from `start` become `size` pixels."""

    start: float
    length: float
    size: int

    def reversed_in(self, side: int) -> "Span":
        return Span(side - self.start - self.length, self.length, self.size)

    def reduced(self, reduction: int, side: int) -> "Span":
        """The same span in an image that is `reduction` times smaller, and `side` pixels long."""
        start = max(self.start / reduction, 0)
        return Span(start, min(self.length / reduction, side - start), self.size)


class View(NamedTuple):
    across: Span
    down: Span
    interpolation: str


def whole_view(width: int, height: int, new_width: int, new_height: int, filter: str) -> View:
    return View(Span(0, width, new_width), Span(0, height, new_height), filter)


def view_of(width: int, height: int, recipe: Preprocessing) -> View:
    """For "crop", the very pixels that torchvision's Resize and CenterCrop would keep."""
    if recipe.fit == "squash":
        return whole_view(width, height, recipe.width, recipe.height, recipe.interpolation)

    def center(side: int, size: int) -> Span:
        assert recipe.shorter_side is not None
        resized = recipe.shorter_side * side // min(width, height)
        scale = side / resized
        margin = resized - size
        offset = margin // 2 if recipe.crop_rounding == "down" else round(margin / 2)
        return Span(offset * scale, size * scale, size)

    return View(center(width, recipe.width), center(height, recipe.height), recipe.interpolation)


def stored_view(picture: Picture, view: View) -> View:
    """The same part of the picture, as it lies before the picture is turned upright."""
    turn, (width, height) = picture.orientation, picture.upright_size
    across = view.across.reversed_in(width) if turn.mirror else view.across
    down = view.down.reversed_in(height) if turn.flip else view.down
    return (
        View(down, across, view.interpolation)
        if turn.transpose
        else View(across, down, view.interpolation)
    )


def reduction_for(view: View) -> int:
    """By how much a picture may be reduced as it is decoded."""
    spare = min(span.length / span.size for span in (view.across, view.down)) / _HEADROOM
    return next((reduction for reduction in (8, 4, 2) if reduction <= spare), 1)


def render(picture: Picture, view: View) -> Pixels:
    """Resamples a view of the upright picture. Only the small result is turned."""
    turn, (width, height) = picture.orientation, picture.upright_size
    if not any(turn) and view.across == (0, width, width) and view.down == (0, height, height):
        return picture.decode(1)[0]
    across, down, _ = stored_view(picture, view)
    stored, reduction = picture.decode(reduction_for(view))
    across = across.reduced(reduction, stored.shape[1])
    down = down.reduced(reduction, stored.shape[0])
    pixels = resample(stored, View(across, down, view.interpolation))

    if turn.transpose:
        pixels = pixels.transpose(1, 0, 2)
    return pixels[:: -1 if turn.flip else 1, :: -1 if turn.mirror else 1]


def resample(pixels: Pixels, view: View) -> Pixels:
    height, width, channels = pixels.shape
    across, down, interpolation = view
    source = ImageData(width, height, _PIXEL_TYPES[channels], pixels.tobytes())
    target = ImageData(across.size, down.size, _PIXEL_TYPES[channels])
    options = ResizeOptions(
        ResizeAlg.convolution(_FILTERS[interpolation]),
        crop_box=CropBox(across.start, down.start, across.length, down.length),
    )
    Resizer().resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(down.size, across.size, channels)
