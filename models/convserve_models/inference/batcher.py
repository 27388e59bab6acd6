"""Shares the cores among queues of items, in batches, with no timer.

A free worker takes what is waiting at that moment. So a lone item starts at once, and batches
form only out of items that would have had to wait anyway.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from convserve_models.inference.turns import Turns

Item = TypeVar("Item")

# Less work than this is not worth another worker: each batch has a fixed cost, and workers on
# tiny batches mostly fight over the GIL.
_WORTHWHILE_SECONDS = 0.005
_RISE_SECONDS = 1
_MAX_FALL = 0.1


@dataclass(eq=False)
class Lane(Generic[Item]):
    """A queue of items that can be run together."""

    # Deals with a batch, and must not raise. The flag says that nothing else is running or
    # waiting, so that the call may use every core.
    run: Callable[[list[Item], bool], None]
    max_batch: int
    max_workers: int = sys.maxsize
    waiting: Turns[Item] = field(default_factory=Turns, init=False)
    seconds_used: float = field(default=0, init=False)
    running: int = field(default=0, init=False)
    item_seconds: float = field(default=_WORTHWHILE_SECONDS, init=False)  # In a fast batch.
    mean_item_seconds: float = field(default=_WORTHWHILE_SECONDS, init=False)
    running_items: int = field(default=0, init=False)

    def record(self, items: int, seconds: float) -> None:
        self.seconds_used += seconds
        each = max(seconds, 1e-6) / items
        # This tracks a low quantile. Small or preempted batches look slow, so it rises only over
        # seconds. Canceled or invalid items look fast, so it falls only in steps.
        lowest = self.item_seconds * (1 - _MAX_FALL)
        highest = self.item_seconds * (1 + seconds / _RISE_SECONDS)
        self.item_seconds = min(max(each, lowest), highest)
        self.mean_item_seconds += 0.1 * (
            min(each, 10 * self.mean_item_seconds) - self.mean_item_seconds
        )

    @property
    def worthwhile_batch(self) -> int:
        return min(self.max_batch, math.ceil(_WORTHWHILE_SECONDS / self.item_seconds))

    @property
    def wants_another_worker(self) -> bool:
        return self.running < self.max_workers and len(self.waiting) >= self.worthwhile_batch


class Batcher:
    """The lane that has had the least time gets the next free core.

    A lane with nothing running starts even when no core is free, and the system then shares them.
    So a light lane never waits out a heavy one's batch.
    """

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._changed = threading.Condition()
        self._lanes: list[Lane[Any]] = []  # Those with work, waiting or running.
        self._workers: list[threading.Thread] = []
        self._level = 0.0  # The time used by the lane that last got a free core.
        self._started: dict[int, float] = {}  # When each busy worker took its batch.
        self._closed = False

    def submit(self, lane: Lane[Item], items: Sequence[Item], sender: Hashable = None) -> None:
        """Senders take turns, so that none waits for all of another's items."""
        with self._changed:
            if not lane.waiting:
                lane.seconds_used = max(lane.seconds_used, self._level)  # Idling earns no credit.
            lane.waiting.add(sender, items)
            if items and lane not in self._lanes:
                self._lanes.append(lane)
                while len(self._workers) < self._cores + len(self._lanes) - 1:
                    worker = threading.Thread(target=self._work, name="worker", daemon=True)
                    worker.start()
                    self._workers.append(worker)
            if not lane.running or lane.wants_another_worker:
                self._wake_a_worker()

    def wait(self, lane: Lane[Any], items: int = 1) -> float:
        """About how many seconds a new sender's items would take to be finished."""
        ahead = min(len(lane.waiting), lane.waiting.senders * max(items, lane.max_batch))
        workers = min(max(self._cores / max(len(self._lanes), 1), 1), lane.max_workers)
        return ((ahead + lane.running_items + items - 1) / workers + 1) * lane.mean_item_seconds

    def trouble(self, stuck_seconds: float) -> str | None:
        """A thread can't be killed, nor its batch taken from it, so only a restart can fix this."""
        with self._changed:
            if not self._closed and not all(worker.is_alive() for worker in self._workers):
                return "A worker thread has died."
            if any(time.perf_counter() - t > stuck_seconds for t in self._started.values()):
                return f"A batch has been running for over {stuck_seconds:g} s."
        return None

    def close(self, seconds: float | None = None) -> bool:
        """Waits for every submitted item to be run, and says whether that happened in time."""
        deadline = time.monotonic() + (seconds or 0)
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if threading.current_thread() not in self._workers:  # A finalizer may run in any thread.
            for worker in self._workers:
                worker.join(None if seconds is None else max(deadline - time.monotonic(), 0))
        return not any(worker.is_alive() for worker in self._workers)

    def _work(self) -> None:
        while taken := self._take():
            lane, batch, alone = taken
            size = len(batch)
            lane.run(batch, alone)
            del taken, batch  # An idle worker must not keep its last items in memory.
            with self._changed:
                lane.record(size, time.perf_counter() - self._started.pop(threading.get_ident()))
                lane.running -= 1
                lane.running_items -= size
                if not lane.running and not lane.waiting:
                    self._lanes.remove(lane)

    def _take(self) -> tuple[Lane[Any], list[Any], bool] | None:
        with self._changed:
            while not (ready := self._ready()):
                if self._closed:
                    return None
                self._changed.wait()
            lane = min(ready, key=lambda lane: lane.seconds_used)
            if len(self._started) < self._cores:
                self._level = lane.seconds_used
            # An even share, or else one worker would still be on a batch while others ran dry.
            share = math.ceil(len(lane.waiting) / min(self._cores, lane.max_workers))
            size = min(max(share, lane.worthwhile_batch), lane.max_batch, len(lane.waiting))
            batch = lane.waiting.take(size)
            self._started[threading.get_ident()] = time.perf_counter()
            lane.running += 1
            lane.running_items += size
            self._wake_a_worker()
            alone = len(self._started) == 1 and not any(other.waiting for other in self._lanes)
            return lane, batch, alone

    def _ready(self) -> list[Lane[Any]]:
        spare = len(self._started) < self._cores
        waiting = (lane for lane in self._lanes if lane.waiting)
        return [
            lane for lane in waiting if not lane.running or (spare and lane.wants_another_worker)
        ]

    def _wake_a_worker(self) -> None:
        """Just one, which wakes the next if it leaves work behind."""
        if self._ready():
            self._changed.notify()
