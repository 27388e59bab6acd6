"""The GPU's side of things that needs no GPU: batch sizes, and what each image is to undergo."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.errors import ImageError
from convserve_models.imaging.picture import Picture, open_picture, open_plain_jpeg
from convserve_models.imaging.view import stored_view, view_of
from convserve_models.inference.session import MAX_BATCH
from convserve_proto import ImageSource, RawImage

# Each is planned, and captured, before serving. Batches are padded to the next.
PADDED_SIZES = (1, 2, 4, 8, 12, 16, 24, MAX_BATCH)
# cuDNN searches for its algorithms when it first meets a size, so each is run before serving.
MODES: Sequence[tuple[int, bool]] = [(size, False) for size in PADDED_SIZES]
# So that copies and decoding overlap inference.
BATCHES_UNDER_WAY = 4

# Larger raw images are resized on the CPU, which spares pinned memory.
MAX_RAW_BYTES = 512 * 512 * 3
# A batch's JPEGs past this many pixels are decoded on the CPU, which bounds GPU memory.
MAX_JPEG_PIXELS = 100_000_000

# One image's order for resample.cu, whose `struct Order` this mirrors.
ORDER = np.dtype(
    [("address", "u8"), ("pitch", "i4"), ("width", "i4"), ("height", "i4")]
    + [(name, "f4") for name in ("left", "crop_width", "top", "crop_height")]
    + [(name, "i4") for name in ("transpose", "mirror", "flip")],
    align=True,
)


class DeviceBatch(NamedTuple):
    address: int
    rows: int
    filled: Any  # The event after which its pixels are there, or None if they are already.


class Geometry(NamedTuple):
    """ORDER from `width` on: the stored size, the part to resample, and how to turn it."""

    width: int
    height: int
    left: float
    crop_width: float
    top: float
    crop_height: float
    transpose: bool = False
    mirror: bool = False
    flip: bool = False


def kernel_options(recipe: Preprocessing) -> tuple[str, ...]:
    macros = {"CHANNELS": recipe.channels, "WIDTH": recipe.width, "HEIGHT": recipe.height}
    macros["BICUBIC"] = int(recipe.interpolation == "bicubic")
    return tuple(f"-D{name}={value}" for name, value in macros.items())


def padded_size(images: int) -> int:
    return next(size for size in PADDED_SIZES if size >= images)


def unchanged(recipe: Preprocessing) -> Geometry:
    """For pixels that the CPU has prepared."""
    return Geometry(recipe.width, recipe.height, 0, recipe.width, 0, recipe.height)


def geometry_on_gpu(source: ImageSource, recipe: Preprocessing) -> Geometry | None:
    """None sends the image the CPU's way, which is also the one that words any error."""
    picture: Picture | None = None
    if recipe.channels == 3 and recipe.fit != "digit":
        with contextlib.suppress(ImageError):
            if not isinstance(source, RawImage):
                picture = open_plain_jpeg(source)
            elif source.channels == 3 and len(source.data) <= MAX_RAW_BYTES:
                picture = open_picture(source, 3)
    if picture is None:
        return None
    across, down, _ = stored_view(picture, view_of(*picture.upright_size, recipe))
    return Geometry(*picture.stored_size, *across[:2], *down[:2], *picture.orientation)
