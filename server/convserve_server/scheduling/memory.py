"""The bound on the memory that requests take, from their first byte to their answer.

Decoding and the queue each have a share, which they count. Requests that are still arriving can't
be counted, because gRPC reveals a message's size only once all of it is there. Making them wait for
a turn would let silent callers stall the rest. So all are read at once, the process's growth is
measured, and some are shed when it nears the bound.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Self

import psutil

from convserve_models.imaging import PROCESS_BUDGET
from convserve_models.inference.cores import memory_limit
from convserve_server.errors import QueueFullError
from convserve_server.heap import return_free_memory

USUAL_BOUND = 2_500_000_000
LARGE_BYTES = 2**20

_DECODING_SHARE, _QUEUE_SHARE = 0.7, 0.2
# Shedding begins at the first share plus what is being decoded, and at the latest at the second.
# The rest is for what arrives before it has had its effect.
_SHEDDING_SHARE, _LAST_SHARE = 0.4, 0.85
_TRIMMING_PRESSURE = 0.7
_SPARED = 8  # One in this many is not shed, so that some get through.
_TICK_SECONDS = 0.02
_GRACE_SECONDS = 0.1  # A small request has arrived by then.
# Growth that outlasts shedding by this many ticks in a row belongs to the models. They are counted,
# rather than timed, because nothing is shed while the event loop is held up.
_SETTLE_TICKS = 100


class Upload:
    """A request that has not been admitted yet. Its block raises QueueFullError if it is shed."""

    def __init__(self, memory: "Memory", on_shed: Callable[[], object] | None = None) -> None:
        """Shedding cancels its task, unless `on_shed` is there to end the wait in another way."""
        self._memory, self.on_shed = memory, on_shed
        self._shed = False
        self.size = 0  # As far as it is known.

    def __enter__(self) -> Self:
        self._task, self.began = asyncio.current_task(self._memory.loop), time.monotonic()
        self._memory.begin(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._memory.uploads.discard(self)
        cancelled = isinstance(error, asyncio.CancelledError)
        if (
            self._shed
            and cancelled
            and not self.on_shed
            and self._task
            and not self._task.uncancel()
        ):
            raise no_room() from None

    def arrived(self, size: int) -> None:
        """Unpacking takes a few times its size, so a large one has to fit first."""
        self.size = size
        if size >= LARGE_BYTES:
            self._memory.relieve()
        if self._shed:
            raise no_room()

    def shed(self) -> None:
        self._shed = True
        self._memory.uploads.discard(self)
        if self.on_shed:
            self.on_shed()
        elif self._task and self._task is not asyncio.current_task():
            self._task.cancel()


class Memory:
    """For use on the event loop alone."""

    def __init__(self, bound: int | None, queued_bytes: Callable[[], int]) -> None:
        """By default, half of a container's limit is left to the models."""
        self.bound = bound or int(min(USUAL_BOUND, memory_limit() / 2))
        self.max_queued_bytes = round(_QUEUE_SHARE * self.bound)
        PROCESS_BUDGET.total = round(_DECODING_SHARE * self.bound)
        self.loop = asyncio.get_running_loop()
        self.uploads: set[Upload] = set()
        self._queued_bytes = queued_bytes
        self._process = psutil.Process()
        self._baseline = self._resident()  # What the process holds without any requests.
        self._trimming: asyncio.Future[None] | None = None
        self._ticking = False
        self._pressed_ticks = 0  # In a row.

    def rebase(self) -> None:
        """Attributes what the process holds now, apart from the queue, to the models."""
        self._baseline = self._resident() - self._queued_bytes()
        self._pressed_ticks = 0

    def begin(self, upload: Upload) -> None:
        self.uploads.add(upload)
        if not self._ticking:
            self._ticking = True
            self.loop.call_later(_TICK_SECONDS, self._tick)

    def relieve(self) -> bool:
        """Sheds most uploads if memory is short: the largest known first, and then the newest.

        Returns whether it is short.
        """
        now = time.monotonic()
        suspects = [
            each
            for each in self.uploads
            if each.size >= LARGE_BYTES or now - each.began > _GRACE_SECONDS
        ]
        if not suspects and not self._pressed_ticks:
            return False
        pressure = self._pressure()
        if pressure > _TRIMMING_PRESSURE and (not self._trimming or self._trimming.done()):
            self._trimming = self.loop.run_in_executor(None, return_free_memory)
        if pressure < 1:
            return False
        suspects.sort(key=lambda each: (each.size, each.began), reverse=True)
        for upload in suspects[: -max(len(suspects) // _SPARED, 1)]:
            upload.shed()
        return True

    def _tick(self) -> None:
        self._pressed_ticks = self._pressed_ticks + 1 if self.relieve() else 0
        if self._pressed_ticks > _SETTLE_TICKS:
            self.rebase()
        self._ticking = bool(self.uploads or self._pressed_ticks)
        if self._ticking:
            self.loop.call_later(_TICK_SECONDS, self._tick)

    def _pressure(self) -> float:
        """Shedding begins at 1."""
        self._baseline = min(self._baseline, resident := self._resident())
        limit = min(_SHEDDING_SHARE * self.bound + PROCESS_BUDGET.held, _LAST_SHARE * self.bound)
        return (resident - self._baseline + PROCESS_BUDGET.held_apart) / limit

    def _resident(self) -> int:
        return int(self._process.memory_info().rss)


def no_room() -> QueueFullError:
    return QueueFullError(
        "The server is busy: it has no memory for this request now. Send it again shortly."
    )
