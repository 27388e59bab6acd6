"""A network on the GPU: fixed buffers, and a captured CUDA graph for each padded batch size."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import cupyx
import numpy as np
import onnxruntime

from convserve_models.inference.cuda.capture import capturing, release_with, using_gpu
from convserve_models.inference.cuda.plan import (
    BATCHES_UNDER_WAY,
    MODES,
    PADDED_SIZES,
    DeviceBatch,
    padded_size,
)
from convserve_models.inference.cuda.provider import capturing_session
from convserve_models.inference.engine import Array
from convserve_models.inference.network import Network
from convserve_models.inference.session import MAX_BATCH, Outputs

_RUNS_TO_CAPTURE = 3
_NOT_CAPTURED = -1


class CudaEngine:
    """Runs queue on one stream, so threads can share the fixed buffers."""

    device, max_batch, max_workers = "cuda", MAX_BATCH, BATCHES_UNDER_WAY
    modes = MODES

    def __init__(self, network: Network, gpu: int) -> None:
        # onnxruntime keeps captured graphs and cuDNN's state for each thread, so one runs them all.
        self._owner = ThreadPoolExecutor(1, "cuda")
        with capturing():
            self._graphs = self._owner.submit(_Graphs, network, gpu).result()
        self.outputs: Sequence[str] = [*self._graphs.outputs]
        release_with(self, self._graphs.release)

    def run(self, batch: DeviceBatch | Array, alone: bool) -> Outputs:
        if isinstance(batch, DeviceBatch):  # Its decoder is using the GPU already.
            return self._run(batch)
        with using_gpu():
            host = np.ascontiguousarray(batch)
            return self._run(DeviceBatch(host.ctypes.data, len(host), None))

    def _run(self, batch: DeviceBatch) -> Outputs:
        pinned, done = self._owner.submit(self._graphs.launch, batch).result()
        done.synchronize()
        return {name: np.array(values[: batch.rows]) for name, values in pinned.items()}


class _Graphs:
    """For one thread."""

    def __init__(self, network: Network, gpu: int) -> None:
        cupy.cuda.Device(gpu).use()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._session, captures = capturing_session(network, gpu, self._stream.ptr)
        source, example = self._session.get_inputs()[0].name, network.known_inputs[:1]
        names = [output.name for output in self._session.get_outputs()]
        examples = self._session.run(names, {source: example}, _run_options(_NOT_CAPTURED))
        self._input = _buffer_for(example)
        self.outputs = dict(zip(names, map(_buffer_for, examples), strict=True))

        self._runs = {}
        for size in reversed(PADDED_SIZES):  # The largest first, so the others fit in its memory.
            binding, options = self._session.io_binding(), _run_options(size)
            binding.bind_input(source, *_first_rows(self._input, size, gpu))
            for name, buffer in self.outputs.items():
                binding.bind_output(name, *_first_rows(buffer, size, gpu))
            for _ in range(_RUNS_TO_CAPTURE if captures else 1):
                self._session.run_with_iobinding(binding, options)
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
            self._runs[size] = binding, options

    def launch(self, batch: DeviceBatch) -> tuple[Outputs, Any]:
        """Only queues the work, so the GPU has the next batch in hand while Python is busy.

        The outputs are valid once the event that comes with them has happened.
        """
        stream = self._stream
        if batch.filled:
            stream.wait_event(batch.filled)
        self._copy(self._input.data.ptr, batch.address, batch.rows * self._input.strides[0])
        self._session.run_with_iobinding(*self._runs[padded_size(batch.rows)])
        pinned = {}
        for name, buffer in self.outputs.items():
            pinned[name] = host = cupyx.empty_pinned(buffer.shape, buffer.dtype)
            self._copy(host.ctypes.data, buffer.data.ptr, batch.rows * buffer.strides[0])
        return pinned, stream.record(cupy.cuda.Event(block=True, disable_timing=True))

    def release(self) -> None:
        del self._runs, self._session

    def _copy(self, target: int, source: int, size: int) -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)


def _buffer_for(example: Array) -> Any:
    return cupy.empty((MAX_BATCH, *example.shape[1:]), example.dtype)


def _first_rows(buffer: Any, rows: int, gpu: int) -> tuple[Any, ...]:
    return "cuda", gpu, buffer.dtype.type, (rows, *buffer.shape[1:]), buffer.data.ptr


def _run_options(graph: int) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options
