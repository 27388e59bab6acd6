"""What the soak's trials share."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from convserve import Client, ConvserveError, Result

T = TypeVar("T")
Findings = Iterator[tuple[bool, str]]  # Whether each met its bar, and what was measured.


@contextlib.contextmanager
def repeating(call: Callable[[], T], threads: int = 1, pause: float = 0) -> Iterator[list[T]]:
    results, stop = list[T](), threading.Event()

    def repeat() -> None:
        while not stop.wait(pause):
            results.append(call())

    with ThreadPoolExecutor(threads) as pool:
        workers = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield results
        finally:
            stop.set()
    for worker in workers:
        worker.result()


def outcome_of(client: Client, image: bytes) -> Result | ConvserveError:
    try:
        return client.classify(image)
    except ConvserveError as error:
        return error
