"""The bound on requests being received. gRPC tells a message's size only once it holds it all."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Self

LARGE_BYTES = 2**20  # A request known to be smaller needs no turn.
_LEASE_SECONDS = 3


class Turn:
    """A context manager, which ends the turn."""

    def __init__(self, end: Callable[["Turn"], None]) -> None:
        self._end, self.began = end, time.monotonic()

    def keep(self) -> None:
        """From now on it does not lapse."""
        self.began = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end(self)


class Uploads:
    """Until a request has its turn, flow control leaves its bytes with the sender.

    So that slow senders can't stop the rest, a turn lapses after a while, and the newest request
    gets the next one.
    """

    def __init__(self, cores: int, lease: float = _LEASE_SECONDS) -> None:
        self._limit, self._lease = max(16, 8 * cores), lease
        self._turns: set[Turn] = set()
        self._waiting: list[asyncio.Future[Turn]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def turn(self) -> Turn:
        if len(self._turns) < self._limit:
            return self._begin()
        self._waiting.append(granted := asyncio.Future[Turn]())
        if not self._timer:
            self._end_lapsed()
        try:
            return await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._end(granted.result())
            raise

    def _begin(self) -> Turn:
        self._turns.add(turn := Turn(self._end))
        return turn

    def _end(self, turn: Turn) -> None:
        self._turns.discard(turn)
        while self._waiting and len(self._turns) < self._limit:
            if not (granted := self._waiting.pop()).cancelled():
                granted.set_result(self._begin())

    def _end_lapsed(self) -> None:
        """It repeats only while somebody waits, so the usual request costs no timer."""
        oldest = time.monotonic() - self._lease
        for turn in [turn for turn in self._turns if turn.began < oldest]:
            self._end(turn)
        self._waiting = [granted for granted in self._waiting if not granted.cancelled()]
        later = asyncio.get_running_loop().call_later
        self._timer = later(self._lease / 20, self._end_lapsed) if self._waiting else None
