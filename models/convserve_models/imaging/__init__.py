"""From pictures as users send them to the uint8 pixels that a network takes."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging.budget import DecodingBudget
from convserve_models.imaging.digit import frame_digits, page_view
from convserve_models.imaging.picture import MAX_DECODING_BYTES, Picture, Pixels, open_picture
from convserve_models.imaging.view import View, reduction_for, render, view_of, whole_view
from convserve_proto import ImageSource

__all__ = [
    "PROCESS_BUDGET",
    "Pixels",
    "assemble",
    "decode",
    "decoded_once",
    "normalised",
    "prepare",
    "preview",
    "thumbnail",
]

PROCESS_BUDGET = DecodingBudget(MAX_DECODING_BYTES)


def decode(source: ImageSource, recipe: Preprocessing) -> Pixels:
    """The step that one image can fail, with ImageError. Its heavy parts release the GIL."""
    with PROCESS_BUDGET.for_one_picture() as reserve:
        picture = open_picture(source, recipe.channels, reserve)
        return render(picture, _view(picture, recipe))


@contextlib.contextmanager
def decoded_once(
    source: ImageSource, recipe: Preprocessing
) -> Iterator[Callable[[Preprocessing], Pixels]]:
    """Yields `decode` for `recipe`, and for smaller views of the same decoded pixels."""
    with PROCESS_BUDGET.for_one_picture() as reserve:
        picture = open_picture(source, recipe.channels, reserve)
        finest, stored = reduction_for(_view(picture, recipe)), functools.cache(picture.decode)
        shared = picture._replace(decode=lambda reduction: stored(min(reduction, finest)))
        yield lambda wanted: render(shared, _view(picture, wanted))


def _view(picture: Picture, recipe: Preprocessing) -> View:
    size = picture.upright_size
    return page_view(*size) if recipe.fit == "digit" else view_of(*size, recipe)


def assemble(decoded: Sequence[Pixels], recipe: Preprocessing) -> Pixels:
    """The network's input, [images, *recipe.shape]. No image affects another."""
    return frame_digits(decoded, recipe) if recipe.fit == "digit" else np.array(decoded)


def prepare(source: ImageSource, recipe: Preprocessing) -> Pixels:
    """Both steps, for one image."""
    pixels: Pixels = assemble([decode(source, recipe)], recipe)[0]
    return pixels


def preview(source: ImageSource, recipe: Preprocessing) -> bytes:
    """The network's input before it is normalized, as a PNG file."""
    pixels = prepare(source, recipe)
    Image.fromarray(pixels[..., 0] if recipe.channels == 1 else pixels).save(
        file := io.BytesIO(), "PNG"
    )
    return file.getvalue()


def thumbnail(source: ImageSource, longer_side: int) -> bytes:
    """The whole upright picture, as a small JPEG with none of its metadata."""
    picture = open_picture(source, channels=3)
    width, height = picture.upright_size
    scale = min(longer_side / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    pixels = render(picture, whole_view(width, height, *size, "bicubic"))
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality=80))


def normalised(pixels: Pixels, recipe: Preprocessing) -> NDArray[np.float32]:
    """A batch as a bundle's plain graph takes it: [images, channels, height, width]."""
    return ((pixels / 255 - recipe.mean) / recipe.std).transpose(0, 3, 1, 2).astype(np.float32)
