"""Which server gets a call, and whether and when a failed one is tried again. No I/O is in here.

No call changes anything on a server, so any may be repeated. Only those are that failed for a
reason which can pass.
"""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterator

import grpc

from convserve._transport import wire
from convserve._transport.route import Route
from convserve.errors import (
    ConvserveError,
    DeadlineExceededError,
    OverloadedError,
    UnavailableError,
)

DEFAULT_RETRIES = 4
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
_SHUN_SECONDS = 1.0
_LEAST_TRY_SECONDS = 0.05


class Replicas:
    """The addresses of a route, in turn, passing over those that have just failed."""

    def __init__(self, route: Route, retries: int) -> None:
        if retries < 0:
            raise ValueError(f"retries must be 0 or more, not {retries}.")
        self.route, self.retries = route, retries
        self._count = len(route.addresses)
        self._turns = itertools.count(random.randrange(self._count))
        self._failed_at = [-math.inf] * self._count

    def pick(self) -> int:
        if self._count == 1:
            return 0
        choices = self.untroubled() or range(self._count)
        return choices[next(self._turns) % len(choices)]

    def untroubled(self) -> list[int]:
        since = time.monotonic() - _SHUN_SECONDS
        return [number for number, at in enumerate(self._failed_at) if at < since]

    def shun(self, number: int) -> None:
        self._failed_at[number] = time.monotonic()


class Attempts:
    """The tries of one call, which share its timeout."""

    def __init__(
        self,
        replicas: Replicas,
        timeout: float | None,
        retries: float | None = None,
        longest_pause: float = _LONGEST_PAUSE,
    ) -> None:
        self._replicas, self._longest_pause = replicas, longest_pause
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._retries = replicas.retries if retries is None else retries
        self._ceiling = min(_FIRST_PAUSE, longest_pause)
        self.pause = 0.0  # To be taken before the next try.

    def __enter__(self) -> tuple[int, float | None]:
        """Begins a try, and gives a replica's number and the time left."""
        self._replica = self._replicas.pick()
        return self._replica, self._deadline and self._deadline - time.monotonic()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """Swallows a failure that may pass."""
        if not isinstance(error, grpc.RpcError):
            return False
        address = self._replicas.route.addresses[self._replica]
        self.failed(self._replica, wire.call_error(address, error.code(), error.details() or ""))
        return True

    def failed(self, replica: int, error: ConvserveError) -> None:
        """Raises the error, unless there is to be another try."""
        if not isinstance(error, OverloadedError | UnavailableError):
            raise error from None
        self._replicas.shun(replica)
        others = self._replicas.untroubled()
        self.pause = 0 if others else random.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(2 * self._ceiling, self._longest_pause)
        self._retries -= 1
        soonest = time.monotonic() + self.pause + _LEAST_TRY_SECONDS
        if self._retries < 0 or (self._deadline and soonest > self._deadline):
            raise error from None


@contextlib.contextmanager
def until_ready(replicas: Replicas, timeout: float) -> Iterator[Attempts]:
    try:
        yield Attempts(replicas, max(timeout, _LEAST_TRY_SECONDS), math.inf, longest_pause=0.05)
    except (UnavailableError, DeadlineExceededError) as error:
        raise UnavailableError(f"Not ready after {timeout:g} s. {error}") from None
