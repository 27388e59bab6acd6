"""From any of Pillow's modes to what a person sees."""

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tiff
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from convserve_models.errors import ImageError

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.

# By Pillow's name for a PNG's samples: the largest of them, and what scales them to 8 bits.
_GRAY_DEPTHS = {"L;2": (3, 85), "L;4": (15, 17)}


def visible(image: Image.Image, channels: int) -> Image.Image:
    """Loaded, with 8 bits per sample, and with anything transparent shown over white."""
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    if image.mode in ("I", "F") or set(tags.get(tiff.SAMPLEFORMAT, [1])) != {1}:
        raise ImageError(
            "The image has signed, 32-bit or floating-point samples, whose range is unknown. "
            "Save it with 8 or 16 unsigned bits per sample."
        )
    if isinstance(image, PngImageFile) and "transparency" in image.info and image.tile:
        _scale_transparent_color(image)
    bits, white_is_zero = _tiff_samples(image) if isinstance(image, TiffImageFile) else (16, False)
    image.load()
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips instead of scaling.
        deep = np.asarray(image)
        hidden = deep == image.info.get("transparency", -1)
        gray = (~deep if white_is_zero else deep) >> (bits - 8)
        image = Image.fromarray(np.where(hidden, 255, gray).astype(np.uint8))
    elif image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == MODES[channels] else image.convert(MODES[channels])


def _tiff_samples(image: TiffImageFile) -> tuple[int, bool]:
    """Their depth, and whether zero is white. Pillow respects neither where it is over 8 bits."""
    tags = image.tag_v2
    bits = max(tags.get(tiff.BITSPERSAMPLE, [1]))
    white_is_zero = tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == 0
    # Pillow leaves compressed files to libtiff, and reads any plane of the others as plain bytes.
    planar = tags.get(tiff.PLANAR_CONFIGURATION) == 2 and tags.get(tiff.COMPRESSION, 1) == 1
    if planar and image.mode != "1" and (bits != 8 or white_is_zero):
        raise ImageError(
            f"The TIFF is planar and uncompressed, with {bits} bits per sample, which can't be "
            "read. Save it with interleaved samples, or as a PNG."
        )
    return bits, white_is_zero


def _scale_transparent_color(image: PngImageFile) -> None:
    """Pillow scales the samples to 8 bits, but not always the color that means transparent."""
    key, samples = image.info["transparency"], str(image.tile[0].args)
    largest, scale = _GRAY_DEPTHS.get(samples, (0, 1))
    if samples == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif largest and key <= largest:  # From 13.1 on, Pillow has scaled it past that.
        image.info["transparency"] = key * scale
