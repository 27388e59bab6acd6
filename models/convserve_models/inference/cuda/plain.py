"""A network on a GPU the plain way: batches from the host, and ordinary runs of the provider."""

import threading
from collections.abc import Sequence
from typing import Self

import numpy as np

from convserve_models.inference.cuda.capture import using_gpu
from convserve_models.inference.cuda.plan import MODES, padded_size
from convserve_models.inference.engine import Array
from convserve_models.inference.network import Network
from convserve_models.inference.session import MAX_BATCH, Outputs, Session, cuda_provider


class CudaEngine:
    device, max_batch, modes = "cuda", MAX_BATCH, MODES

    def __init__(self, session: Session, cores: int) -> None:
        self._session, self.max_workers = session, cores
        self.outputs: Sequence[str] = session.outputs
        self._gpu = threading.Lock()  # One run at a time bounds the GPU's memory.

    @classmethod
    def on_gpu(cls, network: Network, gpu: int, cores: int) -> Self:
        with using_gpu():
            session = Session(network.graph.read_bytes(), network.weights, 1, cuda_provider(gpu))
        return cls(session, cores)

    def run(self, batch: Array, alone: bool) -> Outputs:
        padded = np.resize(batch, (padded_size(len(batch)), *batch.shape[1:]))
        with self._gpu, using_gpu():
            outputs = self._session.run(padded)
        return {name: values[: len(batch)] for name, values in outputs.items()}
