"""Getting one batch onto the GPU, decoded and resized, while other batches run."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cupy
import cupyx
import numpy as np

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging import Pixels
from convserve_models.inference.cuda.capture import release_with
from convserve_models.inference.cuda.nvjpeg import JpegEngine, NoJpegEngineError
from convserve_models.inference.cuda.plan import (
    MAX_RAW_BYTES,
    ORDER,
    DeviceBatch,
    Geometry,
    kernel_options,
)
from convserve_models.inference.session import MAX_BATCH

_THREADS_PER_BLOCK = 256
_ROW_ALIGNMENT = 16
_FIRST_DECODED_BYTES = 2**25  # Room for a batch of photos of the usual size.
_ORDERS_BYTES = MAX_BATCH * ORDER.itemsize


class Stage:
    """A stream and fixed buffers, for one thread at a time. Rows are set, then sent with `send`."""

    def __init__(self, recipe: Preprocessing, gpu: int, takes_jpegs: bool) -> None:
        self._recipe, self._device = recipe, cupy.cuda.Device(gpu)
        self._device.use()
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.batch = cupy.empty((MAX_BATCH, *recipe.shape), np.uint8)

        # One pinned block holds the orders and then the host's pixels, so one copy takes it all.
        size = _ORDERS_BYTES + MAX_BATCH * max(MAX_RAW_BYTES, math.prod(recipe.shape))
        self._pinned, self._uploaded = (
            cupyx.empty_pinned(size, np.uint8),
            cupy.empty(size, np.uint8),
        )
        self._pinned_bytes = memoryview(self._pinned)
        self._orders: dict[int, tuple[Any, ...]] = {}
        self._used = _ORDERS_BYTES

        source = Path(__file__).with_name("resample.cu").read_text(encoding="utf-8")
        self._kernel = cupy.RawKernel(source, "resample", kernel_options(recipe))

        self._jpeg_engine: JpegEngine | None = None
        if takes_jpegs:
            with contextlib.suppress(NoJpegEngineError):
                self._jpeg_engine = JpegEngine()
                self._decoded = cupy.empty(_FIRST_DECODED_BYTES, np.uint8)
                release_with(self, self._jpeg_engine.release)

    @property
    def takes_jpegs(self) -> bool:
        return self._jpeg_engine is not None

    def begin(self) -> None:
        self._device.use()
        self._orders, self._used = {}, _ORDERS_BYTES

    def add_pixels(self, number: int, pixels: bytes | Pixels, geometry: Geometry) -> None:
        data = pixels if isinstance(pixels, bytes) else pixels.tobytes()
        start, self._used = self._used, self._used + len(data)
        self._pinned_bytes[start : self._used] = data
        pitch = geometry.width * self._recipe.channels
        self._orders[number] = (self._uploaded.data.ptr + start, pitch, *geometry)

    def takes(self, jpeg: bytes, geometry: Geometry) -> bool:
        return bool(self._jpeg_engine and self._jpeg_engine.takes(jpeg, *geometry[:2]))

    def add_jpegs(self, jpegs: Sequence[tuple[int, bytes, Geometry]]) -> bool:
        """Once for a batch, with those that it `takes`. It decodes all of them or none."""
        assert self._jpeg_engine
        numbers, files, geometries = zip(*jpegs, strict=True)
        pitches = [-(-3 * each.width // _ROW_ALIGNMENT) * _ROW_ALIGNMENT for each in geometries]
        sizes = (pitch * each.height for pitch, each in zip(pitches, geometries, strict=True))
        *starts, size = itertools.accumulate(sizes, initial=0)
        if size > self._decoded.size:
            self._decoded = cupy.empty(1 << size.bit_length(), np.uint8)
        addresses = [self._decoded.data.ptr + start for start in starts]
        if not self._jpeg_engine.decode(files, addresses, pitches, self.stream.ptr):
            return False
        for number, address, pitch, geometry in zip(
            numbers, addresses, pitches, geometries, strict=True
        ):
            self._orders[number] = (address, pitch, *geometry)
        return True

    def send(self) -> DeviceBatch:
        """Starts filling `batch`, with the rows in the order of their numbers. It does not wait."""
        numbers = sorted(self._orders)
        if numbers:
            orders = self._pinned[:_ORDERS_BYTES].view(ORDER)
            orders[: len(numbers)] = [self._orders[number] for number in numbers]
            self._uploaded.data.copy_from_host_async(
                self._pinned.ctypes.data, self._used, self.stream
            )
            blocks = math.ceil(self._recipe.width * self._recipe.height / _THREADS_PER_BLOCK)
            arguments = self._uploaded, self.batch
            self._kernel(
                (blocks, len(numbers)), (_THREADS_PER_BLOCK,), arguments, stream=self.stream
            )
        return DeviceBatch(self.batch.data.ptr, len(numbers), self.stream.record())
