"""A network on the CPU: every core for a lone batch, and one core for each under load."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Self

from convserve_models.inference.engine import Array
from convserve_models.inference.network import Network
from convserve_models.inference.session import MAX_BATCH, Outputs, Session

# Past a few images, a batch's activations no longer fit the cache. So it is larger only where the
# fixed costs count: in a tiny network, or with large dense layers, which every run reads whole.
_USUAL_BATCH = 4
_BATCH_SECONDS = 0.01
_BATCH_SECONDS_PER_WEIGHT_BYTE = 1.5e-9
_LONGEST_BATCH_SECONDS = 1  # Its first image waits for its last.
# A session's thread count is fixed, so a one-thread and an all-cores session each hold a copy of
# the weights. Larger weights are held once, and their batches take turns on all cores.
_MAX_BYTES_HELD_TWICE = 200e6
# A shorter run is over before other threads would have woken to share it.
_MIN_SHARED_SECONDS = 0.001


class CpuEngine:
    device = "cpu"
    modes: Sequence[tuple[int, bool]] = ((1, False), (1, True))

    def __init__(self, session: Session) -> None:
        self._when_alone = self._under_load = session
        self.outputs: Sequence[str] = session.outputs
        self.max_batch, self.max_workers = MAX_BATCH, 1
        self._turn: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self.images_per_s = 0.0  # On all cores, once that is measured.

    @classmethod
    def tuned(cls, network: Network, cores: int) -> Self:
        """Times the network, to choose its batch size and whether to share a run among cores."""
        graph, image = network.graph.read_bytes(), network.known_inputs[:1]
        size = network.weights.stat().st_size
        threads = cores if size > _MAX_BYTES_HELD_TWICE else 1
        engine = cls(session := Session(graph, network.weights, threads))
        session.run(image)
        started = time.thread_time()  # Other models may be busy meanwhile.
        session.run(image)
        seconds = max(time.thread_time() - started, 1e-6) * threads
        allowed = max(_BATCH_SECONDS, size * _BATCH_SECONDS_PER_WEIGHT_BYTE, _USUAL_BATCH * seconds)
        batch = round(min(allowed, _LONGEST_BATCH_SECONDS) / seconds)
        engine.max_batch = max(1, min(MAX_BATCH, batch))
        engine.max_workers, engine.images_per_s = cores, cores / seconds
        if threads > 1:
            # A second worker decodes meanwhile. On a few cores, fuller batches gain more than that.
            engine._turn, engine.max_workers = threading.Lock(), 2 if cores > 4 else 1
        elif cores > 1 and seconds > _MIN_SHARED_SECONDS:
            engine._when_alone = Session(graph, network.weights, threads=cores)
        return engine

    def run(self, batch: Array, alone: bool) -> Outputs:
        with self._turn:
            return (self._when_alone if alone else self._under_load).run(batch)
