"""Ctrl-C and SIGTERM, which end a command in the same way."""

import contextlib
import signal
from collections.abc import Iterator

_holding, _held = False, 0


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def interrupt_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As SIGINT is in a background job.
            signal.signal(number, _interrupt)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds a signal back until the block ends. A second one gets through, for a blocked write."""
    global _holding, _held
    _holding = True
    try:
        yield
    finally:
        _holding = False
    if number := _held:
        _held = 0
        raise Interrupted(number)


def _interrupt(number: int, frame: object) -> None:
    global _held
    if _held or not _holding:
        _held = 0
        raise Interrupted(number)
    _held = number
