"""Decoding: libjpeg-turbo for well-formed JPEGs, and Pillow for everything else."""

import contextlib
import functools
import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pillow_heif
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from convserve_models.errors import ImageError
from convserve_models.imaging.apart import decode_apart
from convserve_models.imaging.budget import Reserve, no_limit
from convserve_models.imaging.jpeg_end import ends_in_padding, with_end_marker
from convserve_models.imaging.visible import MODES, visible
from convserve_proto import ImageSource, RawImage

Pixels = NDArray[np.uint8]  # Height, width, channels.

MAX_PIXELS = 128_000_000
MAX_SIDE = 65_535
# Measured peaks, in bytes a pixel. The most is for WebP, transparency and deep samples.
_JPEG_COST, _PLAIN_COST, _MOST_COST = 6.5, 8.5, 13.6
MAX_DECODING_BYTES = round(MAX_PIXELS * _MOST_COST)
_MAX_COPIED_PIXELS = 4_000_000
_MAX_PIXELS_UNDER_GIL = 25_000_000
_LIMITS = f"The limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} per side. Scale it down."
_MAX_SCANS = 100  # Encoders write about 10. Each takes a few bytes, and a pass over every pixel.

_DEEP_JPEG_FRAME = re.compile(rb"\xff[\xc1-\xc3\xc9-\xcb]\0[\x0b\x11\x14]([\x09-\x10])")

# Listed, since some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class Orientation(NamedTuple):
    """The steps, in this order, that turn the stored pixels upright."""

    transpose: bool = False
    mirror: bool = False
    flip: bool = False


_UPRIGHT = Orientation()
_EXIF_ORIENTATIONS = {
    2: Orientation(mirror=True),
    3: Orientation(mirror=True, flip=True),
    4: Orientation(flip=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, mirror=True),
    7: Orientation(transpose=True, mirror=True, flip=True),
    8: Orientation(transpose=True, flip=True),
}


class Picture(NamedTuple):
    """An image whose size is known, and whose decoding may still be to come."""

    stored_size: tuple[int, int]  # Width, height.
    orientation: Orientation
    # Given a reduction that the caller can accept (1, 2, 4 or 8), returns the stored pixels and
    # the reduction that was really applied.
    decode: Callable[[int], tuple[Pixels, int]]

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.stored_size
        return (height, width) if self.orientation.transpose else (width, height)


def open_picture(source: ImageSource, channels: int, reserve: Reserve = no_limit) -> Picture:
    if isinstance(source, RawImage):
        return _raw_picture(source, channels, reserve)
    if not source:
        raise ImageError("The image is empty (0 bytes).")
    image = _read_header(source)
    if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
        return _jpeg_picture(source, image, channels, reserve)
    plain = (
        image.mode in ("L", "RGB") and image.format != "WEBP" and not image.has_transparency_data
    )
    pixels = image.width * image.height
    apart = image.format in ("WEBP", "AVIF") and pixels > _MAX_PIXELS_UNDER_GIL
    reserve(round(pixels * (_PLAIN_COST if plain else _MOST_COST)), apart)
    if apart:
        return Picture(
            image.size, _orientation(image), functools.partial(decode_apart, source, channels)
        )
    with _explained(source):
        # Pixels first: Pillow turns a TIFF upright as it loads, and then drops the tag.
        return _pillow_picture(visible(image, channels), _orientation(image))


def decode_here(source: bytes, channels: int, reduction: int) -> Pixels:
    """For the process of `decode_apart`."""
    with _explained(source):
        image = visible(_read_header(source), channels)
    return _pillow_picture(image, _UPRIGHT).decode(reduction)[0]


def open_plain_jpeg(source: bytes) -> Picture | None:
    """Only a whole, baseline, gray or YCbCr JPEG: one on which any two decoders agree."""
    if not (source.startswith(b"\xff\xd8") and source.endswith(b"\xff\xd9")):
        return None
    image = _read_header(source)
    components = [component[0] for component in getattr(image, "layer", ())]
    ycbcr = components == [1, 2, 3] and image.info.get("adobe_transform", 1) == 1
    plain = (ycbcr or len(components) == 1) and "progressive" not in image.info
    return _jpeg_picture(source, image, 3, no_limit) if plain else None


def _read_header(source: bytes) -> Image.Image:
    with _explained(source):
        image = Image.open(io.BytesIO(source), formats=_FORMATS)
    _check_size(*image.size)
    if "progressive" in image.info and source.count(b"\xff\xda\0") > _MAX_SCANS:
        raise ImageError(f"The JPEG has over {_MAX_SCANS} scans. Save it as an ordinary JPEG.")
    return image


def _jpeg_picture(source: bytes, image: Image.Image, channels: int, reserve: Reserve) -> Picture:
    def decode_jpeg(reduction: int) -> tuple[Pixels, int]:
        width, height = (-(-side // reduction) for side in image.size)
        # A progressive file's coefficients are all held, whatever the reduction.
        whole = image.width * image.height
        reserve(round((width * height + whole * ("progressive" in image.info)) * _JPEG_COST))
        space = "RGB" if channels == 3 else "GRAY"
        with contextlib.suppress(ValueError):
            pixels = simplejpeg.decode_jpeg(source, space, min_height=height, min_width=width)
            return pixels, reduction
        # Strict decoding also refuses harmless flaws. Pillow tells them from lost pixels.
        reserve(round(whole * _MOST_COST))
        try:
            if ends_in_padding(source):  # Pillow would take it for pixels.
                raise ImageError("The image is damaged or truncated: the JPEG ends too soon.")
            with _explained(source):
                return _pillow_picture(visible(image, channels), _UPRIGHT).decode(reduction)
        except ImageError:
            if not (ended := with_end_marker(source, len(image.getbands()))):
                raise
        size = {"min_height": height, "min_width": width}
        return simplejpeg.decode_jpeg(ended, space, strict=False, **size), reduction

    return Picture(image.size, _orientation(image), decode_jpeg)


def _pillow_picture(image: Image.Image, orientation: Orientation) -> Picture:
    def pixels(reduction: int) -> tuple[Pixels, int]:
        if image.width * image.height <= _MAX_COPIED_PIXELS:
            reduction = 1  # Copying it whole is cheap, and exact.
        array = np.asarray(image.reduce(reduction) if reduction > 1 else image)
        return array.reshape(*array.shape[:2], -1), reduction

    return Picture(image.size, orientation, pixels)


def _check_size(width: int, height: int) -> None:
    if width == 0 or height == 0:
        raise ImageError(f"The image is empty ({width}x{height} pixels).")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageError(f"The image is too large ({width}x{height} pixels). {_LIMITS}")


def _raw_picture(raw: RawImage, channels: int, reserve: Reserve) -> Picture:
    if raw.channels not in MODES:
        raise ImageError(
            f"Raw pixels must have 1 (gray), 3 (RGB) or 4 (RGBA) channels, not {raw.channels}."
        )
    _check_size(raw.width, raw.height)
    expected = raw.height * raw.width * raw.channels
    if len(raw.data) != expected:
        raise ImageError(
            f"Raw pixels of height {raw.height}, width {raw.width} and {raw.channels} channels "
            f"take {expected:,} bytes, one for each sample, but {len(raw.data):,} were sent."
        )
    reserve(
        round(raw.width * raw.height * (raw.channels if raw.channels == channels else _MOST_COST))
    )
    size = raw.width, raw.height
    if raw.channels == channels:
        pixels = np.frombuffer(raw.data, np.uint8).reshape(raw.height, raw.width, channels)
        return Picture(size, _UPRIGHT, lambda _: (pixels, 1))
    image = Image.frombytes(MODES[raw.channels], size, raw.data)
    return _pillow_picture(visible(image, channels), _UPRIGHT)


def _orientation(image: Image.Image) -> Orientation:
    if image.info:  # Looking costs a tenth of a small image's decoding.
        with contextlib.suppress(Exception):  # Broken metadata is no reason to refuse good pixels.
            return _EXIF_ORIENTATIONS[image.getexif()[ExifTags.Base.Orientation]]
    return _UPRIGHT


@contextlib.contextmanager
def _explained(data: bytes) -> Iterator[None]:
    """Turns the many ways in which Pillow fails into an ImageError."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"The image is too large. {_LIMITS}") from error
    except UnidentifiedImageError as error:
        raise ImageError(_why_unidentified(data)) from error
    except Exception as error:
        raise ImageError(
            f"The image is damaged or truncated: {str(error).strip()[:200]}."
        ) from error


def _why_unidentified(data: bytes) -> str:
    if data.startswith(b"\xff\xd8") and (frame := _DEEP_JPEG_FRAME.search(data, 0, 2**20)):
        return f"The JPEG has {ord(frame[1])}-bit samples. Save it with 8 bits, or as a PNG."
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return (
            "The TIFF is damaged, or has a layout that can't be read, such as floating-point "
            "samples or 12-bit color. Save it with 8 or 16 unsigned bits per sample."
        )
    start = data[:12]
    shown = (
        f'the text "{start.decode()}"'
        if re.fullmatch(rb"[ -~]+", start)
        else f"the bytes {start.hex(' ')}"
    )
    return (
        "The data is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC image, or its header "
        f"is damaged. It starts with {shown}."
    )
