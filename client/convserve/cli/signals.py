"""Makes Ctrl-C and SIGTERM end a command in the same way, by raising KeyboardInterrupt."""

import contextlib
import signal
from collections.abc import Iterator

_deferring = False
_pending = False
_last_signal: int = signal.SIGINT


def exit_code() -> int:
    """The conventional exit code for the signal that interrupted the command."""
    return 128 + _last_signal


def interrupt_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # A background job ignores SIGINT.
            signal.signal(number, _interrupt)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers a signal until the block ends. A second signal interrupts even a blocked write."""
    global _deferring, _pending
    _deferring = True
    try:
        yield
    finally:
        _deferring = False
    if _pending:
        _pending = False
        raise KeyboardInterrupt


def _interrupt(number: int, frame: object) -> None:
    global _last_signal, _pending
    _last_signal = number
    if _pending or not _deferring:
        _pending = False
        raise KeyboardInterrupt
    _pending = True
