"""The bound on decoded pixels held at once. A file of a few kilobytes can unpack to a gigabyte."""

import contextlib
import threading
from collections.abc import Callable, Iterator

# A picture up to this size is not counted: each core holds one at most.
SMALL_PIXELS = 4_000_000

# Waits for room for this many pixels, in place of those that it reserved before.
Reserve = Callable[[int], None]


class NoBudgetError(Exception):
    """The picture is larger than the whole budget."""


class PixelBudget:
    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._changed = threading.Condition()
        self._turn = threading.Lock()  # So that smaller pictures can't keep a large one waiting.

    @contextlib.contextmanager
    def for_one_picture(self) -> Iterator[Reserve]:
        held = 0

        def reserve(pixels: int) -> None:
            nonlocal held
            if held:
                self._release(held)
                held = 0
            if pixels > SMALL_PIXELS:
                self._take(pixels)
                held = pixels

        try:
            yield reserve
        finally:
            reserve(0)

    def _take(self, pixels: int) -> None:
        if pixels > self._total:
            raise NoBudgetError
        with self._turn, self._changed:
            self._changed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels

    def _release(self, pixels: int) -> None:
        with self._changed:
            self._free += pixels
            self._changed.notify()
