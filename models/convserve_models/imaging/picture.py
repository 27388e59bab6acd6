"""Decoding: libjpeg-turbo for sound JPEGs, and Pillow for everything else."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from convserve_models.errors import ImageError

Pixels = NDArray[np.uint8]  # Height, width, channels.

MAX_PIXELS = 128_000_000
MAX_SIDE = 65_535
_LIMITS = f"The limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side: scale it down."

# Listed, since some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")
_RAW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class RawImage(NamedTuple):
    """Decoded pixels as a caller describes them, not yet checked."""

    height: int
    width: int
    channels: int
    data: bytes


ImageSource = bytes | RawImage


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


def open_picture(source: ImageSource, channels: int) -> Picture:
    if isinstance(source, RawImage):
        return _decoded(_raw_pixels(source, channels), _UPRIGHT)
    if not source:
        raise ImageError("The image is empty (0 bytes).")
    with _explained(source):
        image = _read_header(source)
        if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
            return _jpeg_picture(source, image, channels)
        # Pixels first: Pillow turns a TIFF upright as it loads, and then drops the tag.
        return _decoded(_visible_pixels(image, channels), _orientation(image))


def open_plain_jpeg(source: bytes) -> Picture | None:
    """Only a whole, baseline, grey or YCbCr JPEG: one on which any two decoders agree."""
    if not (source.startswith(b"\xff\xd8") and source.endswith(b"\xff\xd9")):
        return None
    with _explained(source):
        image = _read_header(source)
    components = [component[0] for component in getattr(image, "layer", ())]
    ycbcr = components == [1, 2, 3] and image.info.get("adobe_transform", 1) == 1
    plain = (ycbcr or len(components) == 1) and "progressive" not in image.info
    return _jpeg_picture(source, image, 3) if plain else None


def _read_header(source: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(source), formats=_FORMATS)
    _check_size(*image.size)
    return image


def _jpeg_picture(source: bytes, image: Image.Image, channels: int) -> Picture:
    def decode_jpeg(reduction: int) -> tuple[Pixels, int]:
        width, height = (-(-side // reduction) for side in image.size)
        space = "RGB" if channels == 3 else "GRAY"
        try:
            pixels = simplejpeg.decode_jpeg(source, space, min_height=height, min_width=width)
        except ValueError:
            # Strict decoding also refuses harmless flaws. Pillow tells them from lost pixels.
            with _explained(source):
                return _visible_pixels(image, channels), 1
        return pixels, reduction

    return Picture(image.size, _orientation(image), decode_jpeg)


def _decoded(pixels: Pixels, orientation: Orientation) -> Picture:
    return Picture((pixels.shape[1], pixels.shape[0]), orientation, lambda _: (pixels, 1))


def _check_size(width: int, height: int) -> None:
    if width == 0 or height == 0:
        raise ImageError(f"The image is empty ({width}x{height} pixels).")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageError(f"The image is too large ({width}x{height} pixels). {_LIMITS}")


def _raw_pixels(raw: RawImage, channels: int) -> Pixels:
    if raw.channels not in _RAW_MODES:
        raise ImageError(
            f"Raw pixels have 1 (grey), 3 (RGB) or 4 (RGBA) channels, not {raw.channels}."
        )
    _check_size(raw.width, raw.height)
    expected = raw.height * raw.width * raw.channels
    if len(raw.data) != expected:
        raise ImageError(
            f"Raw pixels of height {raw.height}, width {raw.width} and {raw.channels} channels "
            f"take {expected:,} bytes, one for each sample, but {len(raw.data):,} were sent."
        )
    if raw.channels == channels:
        return np.frombuffer(raw.data, np.uint8).reshape(raw.height, raw.width, channels)
    image = Image.frombytes(_RAW_MODES[raw.channels], (raw.width, raw.height), raw.data)
    return _visible_pixels(image, channels)


def _visible_pixels(image: Image.Image, channels: int) -> Pixels:
    """What a person sees: 8 bits a sample, and anything transparent shown over white."""
    if image.mode in ("I", "F"):
        raise ImageError(
            "The image has signed, 32-bit or floating-point samples, whose range is unknown. "
            "Save it with 8 or 16 unsigned bits a sample."
        )
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips instead of scaling.
        deep = np.asarray(image)
        hidden = deep == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(hidden, 255, deep >> 8).astype(np.uint8))
    elif image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    mode = _RAW_MODES[channels]
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(*pixels.shape[:2], channels)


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
        if data[4:12] in _HEIF_BRANDS:
            raise ImageError("HEIC images can't be read. Convert it to JPEG.") from error
        raise ImageError(
            "The data is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF image, or its header is "
            f"damaged. It starts with {data[:12]!r}."
        ) from error
    except Exception as error:
        raise ImageError(f"The image is damaged or cut short: {error}.") from error
