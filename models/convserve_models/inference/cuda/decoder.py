"""Sharing a batch's decoding between the GPU and the CPU."""

import contextlib
import functools
import io
import math
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TYPE_CHECKING

from PIL import Image

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging import Pixels
from convserve_models.imaging.batch import Decoded, Failures
from convserve_models.imaging.pool import DecoderPool
from convserve_models.inference.cuda import plan
from convserve_models.inference.cuda.capture import using_gpu
from convserve_models.inference.cuda.plan import DeviceBatch
from convserve_models.inference.session import MAX_BATCH
from convserve_proto import ImageSource, RawImage

if TYPE_CHECKING:
    from convserve_models.inference.cuda.stage import Stage

_Part = tuple[list[int], Future[Decoded]]


class GpuDecoder:
    """Warm once constructed. What the GPU can't take is decoded on the CPU."""

    def __init__(
        self,
        recipe: Preprocessing,
        stages: Sequence["Stage"],
        cores: int,
        pool: DecoderPool,
    ) -> None:
        self._recipe, self._pool = recipe, pool
        self._cpu_threads = ThreadPoolExecutor(cores, "decode")
        self._threads_per_batch = math.ceil(2 * cores / len(stages))
        self._stages: queue.SimpleQueue[Stage] = queue.SimpleQueue()
        for stage in stages:
            self._stages.put(stage)

        Image.new("RGB", (640, 480)).save(jpeg := io.BytesIO(), "JPEG")
        for _ in (stage for stage in stages if stage.takes_jpegs):
            with self.decode([jpeg.getvalue()] * MAX_BATCH, alone=True) as (batch, _):
                batch.filled.synchronize()

    @contextlib.contextmanager
    def place(self, array: Pixels) -> Iterator[DeviceBatch]:
        with self._stage() as stage:
            for number, row in enumerate(array):
                stage.add_pixels(number, row, plan.unchanged(self._recipe))
            yield stage.send()

    @contextlib.contextmanager
    def decode(
        self, images: Sequence[ImageSource], alone: bool
    ) -> Iterator[tuple[DeviceBatch, Failures]]:
        with self._stage() as stage:
            jpegs, for_cpu, room = [], [], plan.MAX_JPEG_PIXELS
            for number, image in enumerate(images):
                wanted = isinstance(image, RawImage) or stage.takes_jpegs
                if not (wanted and (geometry := plan.geometry_on_gpu(image, self._recipe))):
                    for_cpu.append(number)
                elif isinstance(image, RawImage):
                    stage.add_pixels(number, image.data, geometry)
                elif geometry.width * geometry.height <= room and stage.takes(image, geometry):
                    jpegs.append((number, image, geometry))
                    room -= geometry.width * geometry.height
                else:
                    for_cpu.append(number)

            parts = self._start_on_cpu(images, for_cpu)
            if jpegs and not stage.add_jpegs(jpegs):
                parts += self._start_on_cpu(images, [number for number, _, _ in jpegs])
            failures = self._collect(parts, stage)
            yield stage.send(), failures

    def _start_on_cpu(self, images: Sequence[ImageSource], numbers: list[int]) -> list[_Part]:
        """Spreads them over this batch's share of the cores."""
        decode = functools.partial(self._pool.decode, alone=len(images) == 1)
        ways = min(len(numbers), self._threads_per_batch)
        groups = [numbers[first::ways] for first in range(ways)]
        submit = self._cpu_threads.submit
        return [
            (group, submit(copy_context().run, decode, [images[n] for n in group], self._recipe))
            for group in groups
        ]

    def _collect(self, parts: list[_Part], stage: "Stage") -> Failures:
        failures = Failures()
        for numbers, future in parts:
            pixels, failed = future.result()
            failures |= {numbers[place]: cause for place, cause in failed.items()}
            for number, row in zip((n for n in numbers if n not in failures), pixels, strict=True):
                stage.add_pixels(number, row, plan.unchanged(self._recipe))
        return failures

    @contextlib.contextmanager
    def _stage(self) -> Iterator["Stage"]:
        stage = self._stages.get()
        try:
            with using_gpu():
                stage.begin()
                yield stage
        finally:
            self._stages.put(stage)
