"""The bound on memory for decoding. A file of a few bytes can unpack to a gigabyte."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Protocol

from convserve_models.errors import ImageError, PutOffError

# A picture that takes up to this much is not counted: each core holds one at most.
SMALL_BYTES = 24_000_000


class Reserve(Protocol):
    def __call__(self, size: int, /, apart: bool = False) -> None:
        """Waits for room for this many bytes, in place of those that it reserved before."""


def no_limit(size: int, /, apart: bool = False) -> None:
    """A Reserve for callers that decode one picture at a time."""


_wanted: ContextVar[Callable[[], bool]] = ContextVar("wanted", default=lambda: True)


@contextlib.contextmanager
def large_pictures_only_if(wanted: Callable[[], bool]) -> Iterator[None]:
    """`wanted` is asked before and after the wait for room. A no raises PutOffError."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


class DecodingBudget:
    def __init__(self, total: int) -> None:
        self.total, self.held = total, 0
        self.held_apart = 0  # The part of that which is in other processes.
        self._changed = threading.Condition()
        self._turn = threading.Lock()  # So that smaller pictures can't keep a large one waiting.

    @contextlib.contextmanager
    def for_one_picture(self) -> Iterator[Reserve]:
        held, is_apart = 0, False

        def reserve(size: int, /, apart: bool = False) -> None:
            nonlocal held, is_apart
            if held:
                self._release(held, is_apart)
                held = 0
            if size > SMALL_BYTES:
                check_wanted()
                self._take(size, apart)
                held, is_apart = size, apart
                check_wanted()

        try:
            yield reserve
        finally:
            reserve(0)

    def _take(self, size: int, apart: bool) -> None:
        if size > self.total:
            raise ImageError(
                f"The image is too large: decoding it would take {size / 1e6:,.0f} MB, and the "
                f"server's --max-memory leaves {self.total / 1e6:,.0f} MB for that. Scale it down, "
                "or raise --max-memory."
            )
        with self._turn, self._changed:
            self._changed.wait_for(lambda: self.held + size <= self.total)
            self.held += size
            self.held_apart += size * apart

    def _release(self, size: int, apart: bool) -> None:
        with self._changed:
            self.held -= size
            self.held_apart -= size * apart
            self._changed.notify()


def check_wanted() -> None:
    if not _wanted.get()():
        raise PutOffError
