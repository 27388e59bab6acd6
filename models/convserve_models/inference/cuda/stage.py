"""Getting one batch onto the GPU, decoded and resized, while other batches run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cupy
import cupyx
import numpy as np
from nvidia import nvimgcodec

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging import Pixels
from convserve_models.inference.cuda.plan import MAX_RAW_BYTES, ORDER, Geometry, kernel_options
from convserve_models.inference.session import MAX_BATCH

_THREADS_PER_BLOCK = 256
_ORDERS_BYTES = MAX_BATCH * ORDER.itemsize


class Stage:
    """A stream and fixed buffers, for one thread at a time. Rows are set, then sent with `send`."""

    def __init__(self, recipe: Preprocessing, gpu: int) -> None:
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
        self._decoded: list[Any] = []  # Kept until the next batch, as the kernel reads them late.

        source = Path(__file__).with_name("resample.cu").read_text(encoding="utf-8")
        self._kernel = cupy.RawKernel(source, "resample", kernel_options(recipe))

        kinds = nvimgcodec.BackendKind.HW_GPU_ONLY, nvimgcodec.BackendKind.HYBRID_CPU_GPU
        self._decoder = nvimgcodec.Decoder(
            device_id=gpu,
            max_num_cpu_threads=2,
            backends=[nvimgcodec.Backend(kind) for kind in kinds],
            options=":fancy_upsampling=1",  # Interpolates colour, as libjpeg does.
        )
        self._parameters = nvimgcodec.DecodeParams(apply_exif_orientation=False)

    def begin(self) -> None:
        self._device.use()
        self._orders, self._used, self._decoded = {}, _ORDERS_BYTES, []

    def add_pixels(self, number: int, pixels: bytes | Pixels, geometry: Geometry) -> None:
        data = pixels if isinstance(pixels, bytes) else pixels.tobytes()
        start, self._used = self._used, self._used + len(data)
        self._pinned_bytes[start : self._used] = data
        pitch = geometry.width * self._recipe.channels
        self._orders[number] = (self._uploaded.data.ptr + start, pitch, *geometry)

    def add_jpegs(self, jpegs: Sequence[tuple[int, bytes, Geometry]]) -> list[int]:
        """Returns the numbers of those that the GPU could not decode."""
        if not jpegs:
            return []
        try:
            streams = [nvimgcodec.CodeStream(data) for _, data, _ in jpegs]
            images = self._decoder.decode(
                streams, params=self._parameters, cuda_stream=self.stream.ptr
            )
        except RuntimeError:
            images = [None] * len(jpegs)
        self._decoded += images
        left = []
        for (number, _, geometry), image in zip(jpegs, images, strict=True):
            view = image and image.__cuda_array_interface__
            # The kernel trusts the geometry, so the two parsers have to agree on the size.
            if view and view["shape"] == (geometry.height, geometry.width, 3):
                pitch = view["strides"][0] if view["strides"] else geometry.width * 3
                self._orders[number] = (view["data"][0], pitch, *geometry)
            else:
                left.append(number)
        return left

    def send(self) -> list[int]:
        """Starts filling `batch`, and returns the numbers of its rows. It does not wait."""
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
        return numbers
