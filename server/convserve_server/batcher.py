"""Shares a fixed number of workers among queues of items, in batches, with no timer.

A free worker takes what is waiting at that moment. So a lone item starts at once, and batches
form only out of items that would have had to wait anyway.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


@dataclass(eq=False)
class Lane(Generic[Item]):
    """A queue of items that can be run together, first come first served."""

    # Deals with a batch, and must not raise. The flag says that nothing else is running or
    # waiting, so that the call may use every core.
    run: Callable[[list[Item], bool], None]
    max_batch: int
    waiting: deque[Item] = field(default_factory=deque, init=False)
    seconds_used: float = field(default=0, init=False)


class Batcher:
    """The lane that has had the least worker time goes next, so a heavy one starves no other."""

    def __init__(self, workers: int) -> None:
        self._changed = threading.Condition()
        self._backlog: list[Lane[Any]] = []  # The lanes with waiting items.
        self._level = 0.0  # The time used by the lane that was served last.
        self._running = 0
        self._closed = False
        self._workers = [
            threading.Thread(target=self._work, name=f"worker-{n}", daemon=True)
            for n in range(workers)
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, lane: Lane[Item], items: Sequence[Item]) -> None:
        with self._changed:
            if items and not lane.waiting:
                lane.seconds_used = max(lane.seconds_used, self._level)  # Idling earns no credit.
                self._backlog.append(lane)
            lane.waiting.extend(items)
            self._changed.notify(len(items))

    def close(self) -> None:
        """Returns when every submitted item has been run."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        while taken := self._take():
            lane, batch, alone = taken
            started = time.perf_counter()
            lane.run(batch, alone)
            del taken, batch  # An idle worker must not keep its last items in memory.
            with self._changed:
                self._running -= 1
                lane.seconds_used += time.perf_counter() - started

    def _take(self) -> tuple[Lane[Any], list[Any], bool] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._closed)
            if not self._backlog:
                return None
            lane = min(self._backlog, key=lambda lane: lane.seconds_used)
            self._level = lane.seconds_used
            # An even share, or else one worker would still be on a batch while others ran dry.
            size = min(lane.max_batch, math.ceil(len(lane.waiting) / len(self._workers)))
            batch = [lane.waiting.popleft() for _ in range(size)]
            if not lane.waiting:
                self._backlog.remove(lane)
            self._running += 1
            return lane, batch, self._running == 1 and not self._backlog
