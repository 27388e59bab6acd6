"""The fast path on a GPU. A few batches are under way at once, so decoding overlaps inference."""

import contextlib
import functools
import io
import math
import queue
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Self

import numpy as np
from PIL import Image

from convserve_models.bundle import Bundle
from convserve_models.cuda import plan
from convserve_models.cuda.capture import capturing, using_gpu
from convserve_models.imaging import ImageSource, Pixels, RawImage
from convserve_models.runtime import MAX_BATCH, Logits
from convserve_server.decoder_pool import DecoderPool
from convserve_server.decoding import Decoded, Failures
from convserve_server.engine import Inference

if TYPE_CHECKING:
    from convserve_models.cuda.network import CudaNetwork
    from convserve_models.cuda.stage import Stage

_STAGES = 4
# The thread that feeds the GPU would otherwise wait up to 5 ms, several times a batch, for the GIL.
_SWITCH_SECONDS = 0.0005

_Part = tuple[list[int], Future[Decoded]]


class CudaFastEngine:
    device = "cuda"
    max_batch = MAX_BATCH

    @classmethod
    def on_gpu(
        cls, bundle: Bundle, precision: str, gpu: int, cores: int, decoders: DecoderPool
    ) -> Self:
        from convserve_models.cuda.network import CudaNetwork
        from convserve_models.cuda.stage import Stage

        recipe, classes = bundle.manifest.preprocessing, len(bundle.manifest.labels)
        graph, weights = bundle.graph(precision), bundle.weights(precision)
        with capturing():
            half = precision == "fp16"
            network = CudaNetwork(graph, weights, recipe.shape, classes, gpu, half)
            stages = [Stage(recipe, gpu) for _ in range(_STAGES)]
        sys.setswitchinterval(_SWITCH_SECONDS)
        return cls(bundle, precision, network, stages, cores, decoders)

    def __init__(
        self,
        bundle: Bundle,
        precision: str,
        network: "CudaNetwork",
        stages: Sequence["Stage"],
        cores: int,
        decoders: DecoderPool,
    ) -> None:
        self.precision, self.max_workers = precision, len(stages)
        self._bundle, self._recipe = bundle, bundle.manifest.preprocessing
        self._network, self._cores, self._decoders = network, cores, decoders
        # FP32 promises PyTorch's answers, and the GPU's JPEG decoder rounds differently.
        self._decodes_on_gpu = precision != "fp32"
        self._cpu_threads = ThreadPoolExecutor(cores, "decode")
        self._stages: queue.SimpleQueue[Stage] = queue.SimpleQueue()
        for stage in stages:
            self._stages.put(stage)

        self.check()
        Image.new("RGB", (640, 480)).save(jpeg := io.BytesIO(), "JPEG")
        for _ in stages if self._decodes_on_gpu else ():
            self.infer([jpeg.getvalue()] * MAX_BATCH, alone=True)

    def check(self) -> None:
        for size in plan.PADDED_SIZES:
            run = functools.partial(self._run_at_end_of_batch, size)
            self._bundle.check_answers(self.precision, self.device, run)

    def _run_at_end_of_batch(self, size: int, images: Pixels) -> Logits:
        answers = []
        for pixels in images:
            with self._stage() as stage:
                for number in range(size):
                    row = pixels if number == size - 1 else 255 - pixels
                    stage.add_pixels(number, row, plan.unchanged(self._recipe))
                answers.append(self._network.run(stage.batch, len(stage.send()), stage.stream)[-1])
        return np.array(answers)

    def infer(self, images: Sequence[ImageSource], /, alone: bool) -> Inference:
        with self._stage() as stage:
            jpegs, for_cpu, room = [], [], plan.MAX_JPEG_PIXELS
            for number, image in enumerate(images):
                raw = isinstance(image, RawImage)
                geometry = (
                    plan.geometry_on_gpu(image, self._recipe)
                    if raw or self._decodes_on_gpu
                    else None
                )
                if geometry is None or (not raw and geometry.width * geometry.height > room):
                    for_cpu.append(number)
                elif isinstance(image, RawImage):
                    stage.add_pixels(number, image.data, geometry)
                else:
                    jpegs.append((number, image, geometry))
                    room -= geometry.width * geometry.height

            parts = self._start_on_cpu(images, for_cpu)
            parts += self._start_on_cpu(images, stage.add_jpegs(jpegs))
            failures = self._collect(parts, stage)
            rows, decoded_at = len(stage.send()), time.perf_counter()
            logits = self._network.run(stage.batch, rows, stage.stream) if rows else None
        return Inference(logits, failures, decoded_at)

    def _start_on_cpu(self, images: Sequence[ImageSource], numbers: list[int]) -> list[_Part]:
        """Spreads them over this batch's share of the cores."""
        decode = functools.partial(self._decoders.decode, alone=len(images) == 1)
        ways = min(len(numbers), math.ceil(2 * self._cores / self.max_workers))
        groups = [numbers[first::ways] for first in range(ways)]
        submit = self._cpu_threads.submit
        return [
            (group, submit(decode, [images[n] for n in group], self._recipe)) for group in groups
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
