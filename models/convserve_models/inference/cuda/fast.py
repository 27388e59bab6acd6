"""The fast path on a GPU. A few batches are under way at once, so decoding overlaps inference."""

import contextlib
import functools
import io
import math
import queue
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging import Pixels
from convserve_models.imaging.batch import Decoded, Failures
from convserve_models.imaging.pool import DecoderPool
from convserve_models.inference.cuda import plan
from convserve_models.inference.cuda.capture import capturing, using_gpu
from convserve_models.inference.network import Network
from convserve_models.inference.session import LOGITS, MAX_BATCH, Outputs
from convserve_proto import ImageSource, RawImage

if TYPE_CHECKING:
    from convserve_models.inference.cuda.graphs import CudaGraphs
    from convserve_models.inference.cuda.stage import Stage

_STAGES = 4
# The thread that feeds the GPU would otherwise wait up to 5 ms, several times a batch, for the GIL.
_SWITCH_SECONDS = 0.0005

_Part = tuple[list[int], Future[Decoded]]


class DeviceBatch(NamedTuple):
    pixels: Any
    rows: int
    filled_by: Any  # The stream, which may still be at it.


def open_fast_path(
    network: Network, recipe: Preprocessing, gpu: int, cores: int, pool: DecoderPool
) -> tuple["GpuDecoder", "GraphEngine"]:
    from convserve_models.inference.cuda.graphs import CudaGraphs
    from convserve_models.inference.cuda.stage import Stage

    classes, half = network.known_logits.shape[1], network.precision == "fp16"
    with capturing():
        graph = network.graph.read_bytes()
        graphs = CudaGraphs(graph, network.weights, recipe.shape, classes, gpu, half)
        stages = [Stage(recipe, gpu) for _ in range(_STAGES)]
    sys.setswitchinterval(_SWITCH_SECONDS)
    # FP32 promises PyTorch's answers, and the GPU's JPEG decoder rounds differently.
    return GpuDecoder(recipe, stages, cores, pool, takes_jpegs=half), GraphEngine(graphs)


class GraphEngine:
    """Its batches come from a GpuDecoder, which holds the GPU for as long as they live."""

    device, max_batch, max_workers, modes = "cuda", MAX_BATCH, _STAGES, plan.MODES
    outputs: Sequence[str] = (LOGITS,)

    def __init__(self, graphs: "CudaGraphs") -> None:
        self._graphs = graphs

    def run(self, batch: DeviceBatch, alone: bool) -> Outputs:
        return {LOGITS: self._graphs.run(*batch)}


class GpuDecoder:
    """Warm once constructed. What the GPU can't take is decoded on the CPU."""

    def __init__(
        self,
        recipe: Preprocessing,
        stages: Sequence["Stage"],
        cores: int,
        pool: DecoderPool,
        takes_jpegs: bool,
    ) -> None:
        self._recipe, self._pool, self._takes_jpegs = recipe, pool, takes_jpegs
        self._cpu_threads = ThreadPoolExecutor(cores, "decode")
        self._threads_per_batch = math.ceil(2 * cores / len(stages))
        self._stages: queue.SimpleQueue[Stage] = queue.SimpleQueue()
        for stage in stages:
            self._stages.put(stage)

        Image.new("RGB", (640, 480)).save(jpeg := io.BytesIO(), "JPEG")
        for _ in stages if takes_jpegs else ():
            with self.decode([jpeg.getvalue()] * MAX_BATCH, alone=True) as (batch, _):
                batch.filled_by.synchronize()

    @contextlib.contextmanager
    def place(self, array: Pixels) -> Iterator[DeviceBatch]:
        with self._stage() as stage:
            for number, row in enumerate(array):
                stage.add_pixels(number, row, plan.unchanged(self._recipe))
            yield _sent(stage)

    @contextlib.contextmanager
    def decode(
        self, images: Sequence[ImageSource], alone: bool
    ) -> Iterator[tuple[DeviceBatch, Failures]]:
        with self._stage() as stage:
            jpegs, for_cpu, room = [], [], plan.MAX_JPEG_PIXELS
            for number, image in enumerate(images):
                raw = isinstance(image, RawImage)
                geometry = (
                    plan.geometry_on_gpu(image, self._recipe) if raw or self._takes_jpegs else None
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
            yield _sent(stage), failures

    def _start_on_cpu(self, images: Sequence[ImageSource], numbers: list[int]) -> list[_Part]:
        """Spreads them over this batch's share of the cores."""
        decode = functools.partial(self._pool.decode, alone=len(images) == 1)
        ways = min(len(numbers), self._threads_per_batch)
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


def _sent(stage: "Stage") -> DeviceBatch:
    return DeviceBatch(stage.batch, len(stage.send()), stage.stream)
