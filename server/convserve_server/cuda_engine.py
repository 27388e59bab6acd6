"""A network on a GPU the plain way: decoding on the CPU, and ordinary runs of the provider."""

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from convserve_models.bundle import Bundle
from convserve_models.cuda.capture import using_gpu
from convserve_models.cuda.plan import PADDED_SIZES, padded_size
from convserve_models.imaging import Pixels
from convserve_models.runtime import MAX_BATCH, Logits, Session
from convserve_server.decoder_pool import DecoderPool
from convserve_server.engine import Inference, network_input


class CudaEngine:
    device = "cuda"
    max_batch = MAX_BATCH

    def __init__(
        self, bundle: Bundle, precision: str, session: Session, cores: int, decoders: DecoderPool
    ) -> None:
        self.precision, self.max_workers = precision, cores
        self._bundle, self._session, self._decoders = bundle, session, decoders
        self._gpu = threading.Lock()  # One run at a time bounds the GPU's memory.
        self.check()

    def check(self) -> None:
        """At every size, since cuDNN searches for its algorithms when it first meets one."""
        for size in PADDED_SIZES:
            run = functools.partial(self._run_in_batches_of, size)
            self._bundle.check_answers(self.precision, self.device, run)

    def _run_in_batches_of(self, size: int, images: Pixels) -> Logits:
        return np.array([self._run(np.array([pixels] * size))[-1] for pixels in images])

    def infer(self, inputs: Sequence[Any], alone: bool) -> Inference:
        pixels, failures = network_input(inputs, self._bundle, self._decoders, alone)
        decoded_at = time.perf_counter()
        return Inference(self._run(pixels) if len(pixels) else None, failures, decoded_at)

    def _run(self, pixels: Pixels) -> Logits:
        padded = np.resize(pixels, (padded_size(len(pixels)), *pixels.shape[1:]))
        with self._gpu, using_gpu():
            return self._session.run(padded)[: len(pixels)]
