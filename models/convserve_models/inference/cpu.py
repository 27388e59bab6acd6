"""A network on the CPU: every core for a lone batch, and one core for each under load."""

import time
from collections.abc import Sequence
from typing import Self

from convserve_models.inference.engine import Array
from convserve_models.inference.network import Network
from convserve_models.inference.session import MAX_BATCH, Outputs, Session

# A batch takes about this long at most: a larger one saves little, and its activations no longer
# fit the cache. But every batch reads all the weights, so large ones get time to make that pay.
_BATCH_SECONDS = 0.01
_BATCH_SECONDS_PER_WEIGHT_BYTE = 1.5e-9
# A shorter run is over before other threads would have woken to share it.
_MIN_SHARED_SECONDS = 0.001


class CpuEngine:
    device = "cpu"
    modes: Sequence[tuple[int, bool]] = ((1, False), (1, True))

    def __init__(self, session: Session) -> None:
        self._when_alone = self._under_load = session
        self.max_batch, self.max_workers = MAX_BATCH, 1
        self.images_per_s = 0.0  # On all cores, once that is measured.

    @classmethod
    def tuned(cls, network: Network, cores: int) -> Self:
        """Times the network, to choose its batch size and whether to share a run among cores."""
        graph, image = network.graph.read_bytes(), network.known_inputs[:1]
        engine = cls(session := Session(graph, network.weights, threads=1))
        session.run(image)
        started = time.thread_time()  # Other models may be busy meanwhile.
        session.run(image)
        seconds = max(time.thread_time() - started, 1e-6)
        size = network.weights.stat().st_size
        allowed = max(_BATCH_SECONDS, size * _BATCH_SECONDS_PER_WEIGHT_BYTE)
        engine.max_batch = max(1, min(MAX_BATCH, int(allowed / seconds)))
        engine.max_workers, engine.images_per_s = cores, cores / seconds
        if cores > 1 and seconds > _MIN_SHARED_SECONDS:
            # A session's thread count is fixed, so this takes a second copy of the weights.
            engine._when_alone = Session(graph, network.weights, threads=cores)
        return engine

    def run(self, batch: Array, alone: bool) -> Outputs:
        return (self._when_alone if alone else self._under_load).run(batch)
