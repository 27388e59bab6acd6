"""While a CUDA graph is being captured, another thread's allocation or wait would spoil it."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

_door = threading.Lock()
_changed = threading.Condition()
_users = 0


@contextlib.contextmanager
def using_gpu() -> Iterator[None]:
    """Any number of threads at once, but none during a capture. It must not be nested."""
    global _users
    with _door, _changed:
        _users += 1
    try:
        yield
    finally:
        with _changed:
            _users -= 1
            _changed.notify()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Waits for those using the GPU, and holds back the next."""
    with _door:
        with _changed:
            _changed.wait_for(lambda: not _users)
        yield


def release_with(owner: object, release: Callable[[], None]) -> None:
    """Freeing GPU memory would spoil a capture too, and an owner may die in any thread."""
    thread = threading.Thread(target=using_gpu()(release), name="release", daemon=True)
    weakref.finalize(owner, thread.start).atexit = False
