"""Converts a caller's image to encoded bytes or raw pixels, without requiring Pillow or numpy."""

import contextlib
import io
import os
from typing import Any, Protocol, runtime_checkable

from convserve.errors import InvalidImageError
from convserve_proto import MAX_MESSAGE_BYTES, ImageSource, RawImage

_READ_BYTES = 2**20
_MAX_IMAGE_BYTES = MAX_MESSAGE_BYTES - 1024  # The rest of a request needs a little room.


class _HasPixels(Protocol):
    """A numpy array or a PIL image."""

    @property
    def __array_interface__(self) -> dict[str, Any]: ...


@runtime_checkable
class _PilImage(Protocol):
    def getexif(self) -> Any: ...


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | _Readable | _HasPixels


def to_source(image: ImageLike) -> ImageSource:
    if isinstance(image, str | os.PathLike):
        return _encoded(read_file(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return _encoded(bytes(image))
    if isinstance(image, _PilImage):
        return _from_pil(image)
    if hasattr(image, "__array_interface__"):
        return _from_array(image)
    if hasattr(image, "read"):
        return _from_file_object(image)
    raise InvalidImageError(
        f"A value of type {type(image).__name__} is not an image. Pass a path, a file's bytes, a "
        "binary file object, a PIL image or a uint8 numpy array."
    )


def size_of(source: ImageSource) -> int:
    return len(source.data if isinstance(source, RawImage) else source)


def _check_size(size: int) -> None:
    if size > _MAX_IMAGE_BYTES:
        raise InvalidImageError(
            f"The image is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB. Send it as a "
            "JPEG, or scale it down."
        )


def _encoded(data: bytes) -> ImageSource:
    _check_size(len(data))
    return data


def _pixels(height: int, width: int, channels: int, image: Any) -> ImageSource:
    _check_size(height * width * channels)
    return RawImage(height, width, channels, image.tobytes())


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (creating a Path is slower)
            size = os.fstat(file.fileno()).st_size
            _check_size(size)
            return file.read(size or _MAX_IMAGE_BYTES + 1)  # A pipe's size is 0.
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidImageError(f"Can't read {str(path)[:300]!r}: {cause}.") from error


def _from_file_object(file: _Readable) -> ImageSource:
    """Reads from the file's current position."""
    if isinstance(file, io.TextIOBase):
        raise InvalidImageError("The file is open in text mode. Open it with the mode 'rb'.")
    parts, size = [], 0
    try:
        while part := file.read(_READ_BYTES):
            if not isinstance(part, bytes):
                raise InvalidImageError(
                    "The file's read() does not return bytes. Pass a binary file."
                )
            _check_size(size := size + len(part))
            parts.append(part)
    except (OSError, ValueError) as error:
        raise InvalidImageError(f"The file object can't be read: {error}.") from error
    if not parts:
        raise InvalidImageError("The file object is empty, or at its end. Call seek(0) first.")
    return b"".join(parts)


def _from_array(array: Any) -> ImageSource:
    shape = tuple(array.shape)
    if array.dtype != "uint8":
        raise InvalidImageError(
            f"The array's type is {array.dtype}. Pass uint8 pixels from 0 to 255, and leave the "
            "normalization to convserve."
        )
    with_channels = (*shape, 1) if len(shape) == 2 else shape
    if len(with_channels) != 3 or with_channels[2] not in (1, 3, 4):
        raise InvalidImageError(
            f"The array has the shape {shape}. Pass one image as (height, width) or (height, "
            "width, channels), with 1, 3 or 4 channels. If the channels come first, use "
            "transpose(1, 2, 0)."
        )
    height, width, channels = with_channels
    return _pixels(height, width, channels, array)


def _from_pil(image: Any) -> ImageSource:
    """Converts the image so that it gets the same answer as its file would."""
    from PIL import ImageOps

    try:
        image.load()
        with contextlib.suppress(Exception):  # Broken metadata is no reason to refuse the pixels.
            image = ImageOps.exif_transpose(image)
        if image.mode in ("L", "RGB", "RGBA") and "transparency" not in image.info:
            return _pixels(image.height, image.width, len(image.mode), image)
        # Other modes, such as palette and 16-bit, go in a lossless file for the server to convert.
        file = io.BytesIO()
        if "transparency" in image.info or image.mode == "P":
            image.save(file, "PNG", compress_level=1)
        else:
            image.save(file, "TIFF", compression="raw")
    except (OSError, ValueError) as error:
        raise InvalidImageError(f"The PIL image can't be read: {error}.") from error
    return _encoded(file.getvalue())
