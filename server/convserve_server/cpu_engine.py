"""A network on the CPU: every core for a lone batch, and one core for each under load."""

import time
from collections.abc import Sequence
from typing import Any

from convserve_models.bundle import Bundle
from convserve_models.runtime import MAX_BATCH
from convserve_server.decoder_pool import DecoderPool
from convserve_server.engine import Inference, network_input

# A batch takes about this long at most, as its first image waits for its last. But every batch
# reads all the weights, so one with large dense layers gets time enough to make that pay.
_BATCH_SECONDS = 0.1
_BATCH_SECONDS_PER_WEIGHT_BYTE = 1.5e-9
# A shorter run is over before other threads would have woken to share it.
_MIN_SHARED_SECONDS = 0.001
# Decoding holds the GIL for part of its time. Past this many images a second, that starts to tell.
_MAX_THREADED_RATE = 700


class CpuEngine:
    device = "cpu"

    def __init__(self, bundle: Bundle, precision: str, cores: int, decoders: DecoderPool) -> None:
        self.precision, self.max_workers = precision, cores
        self._bundle = bundle
        self._when_alone = self._under_load = bundle.session(precision, threads=1)
        started = time.thread_time()  # Other models may be busy meanwhile.
        self._under_load.run(bundle.known_inputs[:1])
        seconds = max(time.thread_time() - started, 1e-6)
        size = bundle.weights(precision).stat().st_size
        allowed = max(_BATCH_SECONDS, size * _BATCH_SECONDS_PER_WEIGHT_BYTE)
        self.max_batch = max(1, min(MAX_BATCH, int(allowed / seconds)))
        needs_helpers = cores > 1 and cores / seconds > _MAX_THREADED_RATE
        self._decoders = decoders if needs_helpers else DecoderPool(limit=0)
        if cores > 1 and seconds > _MIN_SHARED_SECONDS:
            # A session's thread count is fixed, so this takes a second copy of the weights.
            self._when_alone = bundle.session(precision, threads=cores)

    def check(self) -> None:
        self._bundle.check_answers(self.precision, self.device, self._under_load.run_each)

    def infer(self, inputs: Sequence[Any], alone: bool) -> Inference:
        pixels, failures = network_input(inputs, self._bundle, self._decoders, alone)
        decoded_at = time.perf_counter()
        session = self._when_alone if alone else self._under_load
        return Inference(session.run(pixels) if len(pixels) else None, failures, decoded_at)
