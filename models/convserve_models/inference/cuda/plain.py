"""A network on a GPU the plain way: batches from the host, and ordinary runs of the provider."""

import threading
from collections.abc import Sequence

import numpy as np

from convserve_models.inference.cuda.capture import using_gpu
from convserve_models.inference.cuda.plan import MODES, padded_size
from convserve_models.inference.cuda.provider import open_session
from convserve_models.inference.engine import Array
from convserve_models.inference.network import Network
from convserve_models.inference.session import MAX_BATCH, Outputs


class PlainEngine:
    device, max_batch, modes = "cuda", MAX_BATCH, MODES

    def __init__(self, network: Network, gpu: int, cores: int) -> None:
        with using_gpu():
            self._session, self.max_workers = open_session(network, gpu), cores
        self.outputs: Sequence[str] = [output.name for output in self._session.get_outputs()]
        self._input = self._session.get_inputs()[0].name
        self._gpu = threading.Lock()  # One run at a time bounds the GPU's memory.

    def run(self, batch: Array, alone: bool) -> Outputs:
        padded = np.resize(batch, (padded_size(len(batch)), *batch.shape[1:]))
        with self._gpu, using_gpu():
            outputs = self._session.run(self.outputs, {self._input: padded})
        return {
            name: values[: len(batch)] for name, values in zip(self.outputs, outputs, strict=True)
        }
