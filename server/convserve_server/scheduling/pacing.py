"""Handling a flood of refused calls in bursts, which leaves more of the cores for inference.

Each call that wakes the event loop finds the CPU's caches filled with the network's data, and
refusing it then costs about twice as much. So the loop pauses between bursts, as a network driver
coalesces interrupts.
"""

import asyncio
import time

_PAUSE_SECONDS = 0.04
_QUIET_SECONDS = 0.002  # A burst is over once nothing has been refused for this long.
# A pause delays every caller, so there is none unless they all wait far longer than that anyway.
_MIN_WAIT_SECONDS = 10 * _PAUSE_SECONDS


class Pacer:
    """For use on the event loop alone, by a server that has one model."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None

    def refused(self, wait: float) -> None:
        """`wait` is how many seconds a call that was admitted now would take."""
        if self._pause:
            self._pause.cancel()
        if wait >= _MIN_WAIT_SECONDS:
            self._pause = self._loop.call_later(_QUIET_SECONDS, time.sleep, _PAUSE_SECONDS)
