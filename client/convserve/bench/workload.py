"""The images that a test sends."""

import io
import random
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from convserve.errors import ConvserveError, InvalidImageError
from convserve.images import read_file
from convserve_proto.files.labelled import ImageSet

if TYPE_CHECKING:
    from PIL import Image

_BUILT_IN = Path(__file__).with_name("cat.jpg")  # By Stefan van der Walt; CC0.

# Images are held in memory, so that the disk is not what is measured.
_MAX_IMAGES, _MAX_BYTES = 10_000, 256 * 2**20


class Sample(NamedTuple):
    path: Path
    data: bytes

    @property
    def name(self) -> str:
        return self.path.name if self.path == _BUILT_IN else str(self.path)


def built_in_images() -> ImageSet:
    return ImageSet(_BUILT_IN.parent, [_BUILT_IN], [""], None)


def load_samples(images: ImageSet, pixels: int | None = None) -> list[Sample]:
    """Shuffles with a fixed seed, so that a short run, or part of a large folder, is a fair mix."""
    paths = images.paths.copy()
    samples = []
    size = 0
    random.Random(0).shuffle(paths)
    for path in paths[:_MAX_IMAGES]:
        samples.append(Sample(path, prepared(path, pixels)))
        if (size := size + len(samples[-1].data)) > _MAX_BYTES:
            break
    return samples


def prepared(path: Path, pixels: int | None) -> bytes:
    data = read_file(path)
    return _fitted(data, str(path), pixels, pixels).tobytes() if pixels else data


def imagenet_tensor(data: bytes, height: int, width: int) -> bytes:
    """Returns FP32 planes with ImageNet's preprocessing: an 87.5% center crop, normalized."""
    bands = _fitted(data, "one of the images", width, height, bleed=0.0625).split()
    return b"".join(
        band.convert("F").point(lambda v, m=mean, s=std: (v / 255 - m) / s).tobytes()
        for band, mean, std in zip(bands, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), strict=True)
    )


def _fitted(data: bytes, name: str, width: int, height: int, bleed: float = 0) -> "Image.Image":
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ConvserveError("Sending decoded pixels needs Pillow: pip install pillow") from None
    try:
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    except OSError as error:
        raise InvalidImageError(
            f"Pillow can't decode {name}. Remove or replace the file."
        ) from error
    return ImageOps.fit(upright, (width, height), bleed=bleed)
