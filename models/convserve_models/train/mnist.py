"""Reads MNIST's IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convserve_models.errors import ModelError

_UNSIGNED_BYTES = 0x800  # An IDX file starts with this plus its number of dimensions.


def read_mnist(
    folder: Path, part: Literal["train", "t10k"]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Returns images [n, height, width] and labels [n]."""
    images = _read_idx(folder, f"{part}-images", 3)
    labels = _read_idx(folder, f"{part}-labels", 1)
    if len(images) != len(labels) or not images.size or labels.max() > 9:
        raise ModelError(
            f"The {part} files in {folder} contain {len(images)} images and {len(labels)} labels, "
            "but each image needs one label from 0 to 9. Download MNIST again."
        )
    return images, labels


def _read_idx(folder: Path, stem: str, dimensions: int) -> NDArray[np.uint8]:
    # Unpacking tools and mirrors turn "-idx" into ".idx".
    pattern = f"{stem}[-.]idx{dimensions}-ubyte*"
    path = min((path for path in folder.rglob(pattern) if path.is_file()), default=None)
    if path is None:
        raise ModelError(
            f"{folder} has no {stem}-idx{dimensions}-ubyte.gz. Give --data the folder with "
            "MNIST's four files, gzipped or not."
        )
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", data)
        values = np.frombuffer(data, np.uint8, offset=4 * (1 + dimensions))
        if magic != _UNSIGNED_BYTES + dimensions or len(values) != math.prod(shape):
            raise ValueError("its header does not match its contents")
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error, ValueError) as error:
        raise ModelError(f"{path} is damaged: {error}. Download it again.") from error
    return values.reshape(shape)
