"""A network on the GPU, as a captured CUDA graph for each padded batch size."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cupy
import cupyx
import numpy as np
import onnxruntime

from convserve_models.inference.cuda.plan import PADDED_SIZES, padded_size
from convserve_models.inference.session import MAX_BATCH, Floats, cuda_provider, load_graph

_RUNS_TO_CAPTURE = 3


class CudaGraphs:
    """Any thread may call `run`. Runs queue on one stream, so the fixed buffers are safe."""

    def __init__(
        self,
        graph: bytes,
        weights: Path,
        shape: tuple[int, ...],
        classes: int,
        gpu: int,
        half: bool,
    ) -> None:
        self._classes = classes
        # onnxruntime keeps its captured graphs for each thread, so one thread launches them all.
        self._owner = ThreadPoolExecutor(1, "cuda", initializer=cupy.cuda.Device(gpu).use)
        self._owner.submit(self._capture, graph, weights, shape, gpu, half).result()

    def run(self, batch: Any, rows: int, filled_by: Any) -> Floats:
        """Takes the first rows of a device array, once the stream that is filling it is done."""
        logits = cupyx.empty_pinned((MAX_BATCH, self._classes), np.float32)
        done = self._owner.submit(self._launch, batch, rows, filled_by.record(), logits).result()
        done.synchronize()
        return np.array(logits[:rows])

    def _launch(self, batch: Any, rows: int, filled: Any, logits: Floats) -> Any:
        """Only queues the work, so the GPU has the next batch in hand while Python is busy."""
        stream = self._stream
        stream.wait_event(filled)
        self._pixels.data.copy_from_device_async(batch.data, rows * batch.strides[0], stream)
        self._session.run_with_iobinding(*self._graphs[padded_size(rows)])
        self._logits.data.copy_to_host_async(logits.ctypes.data, logits[:rows].nbytes, stream)
        return stream.record(cupy.cuda.Event(block=True, disable_timing=True))

    def _capture(
        self, graph: bytes, weights: Path, shape: tuple[int, ...], gpu: int, half: bool
    ) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._pixels = cupy.empty((MAX_BATCH, *shape), np.uint8)
        self._logits = cupy.empty((MAX_BATCH, self._classes), np.float32)
        provider = cuda_provider(
            gpu,
            user_compute_stream=str(self._stream.ptr),
            enable_cuda_graph=1,
            prefer_nhwc=int(half),  # The layout that tensor cores take.
            fuse_conv_bias=int(half),
        )
        self._session = load_graph(graph, weights, provider, threads=1)

        self._graphs = {}
        for size in reversed(PADDED_SIZES):  # The largest first, so the others fit in its memory.
            binding, options = self._session.io_binding(), onnxruntime.RunOptions()
            for bind, name, array in (
                (binding.bind_input, "pixels", self._pixels[:size]),
                (binding.bind_output, "logits", self._logits[:size]),
            ):
                bind(name, "cuda", gpu, array.dtype.type, array.shape, array.data.ptr)
            options.add_run_config_entry("gpu_graph_id", str(size))
            for _ in range(_RUNS_TO_CAPTURE):
                self._session.run_with_iobinding(binding, options)
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
            self._graphs[size] = binding, options
