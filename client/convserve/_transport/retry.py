"""Chooses the server for a call, and decides whether and when to retry. It does no I/O.

No call changes anything on a server, so every call is safe to repeat. A call is retried only if
its error may be temporary.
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
_AVOID_SECONDS = 1.0
_MIN_ATTEMPT_SECONDS = 0.05


class Replicas:
    """Picks a route's addresses in turn, and skips those that have just failed."""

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
        choices = self.healthy() or range(self._count)
        return choices[next(self._turns) % len(choices)]

    def healthy(self) -> list[int]:
        since = time.monotonic() - _AVOID_SECONDS
        return [number for number, at in enumerate(self._failed_at) if at < since]

    def avoid(self, number: int) -> None:
        self._failed_at[number] = time.monotonic()


class Attempts:
    """The attempts at one call, which share its timeout."""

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
        self.pause = 0.0  # The seconds to wait before the next attempt.

    def __enter__(self) -> tuple[int, float | None]:
        """Begins an attempt, and returns the replica's number and the time left."""
        self._replica = self._replicas.pick()
        return self._replica, self._deadline and self._deadline - time.monotonic()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """Suppresses a gRPC error if the call should be retried."""
        if not isinstance(error, grpc.RpcError):
            return False
        address = self._replicas.route.addresses[self._replica]
        self.failed(self._replica, wire.call_error(address, error.code(), error.details() or ""))
        return True

    def failed(self, replica: int, error: ConvserveError) -> None:
        """Raises the error, unless the call should be retried."""
        if not isinstance(error, OverloadedError | UnavailableError):
            raise error from None
        self._replicas.avoid(replica)
        others = self._replicas.healthy()
        self.pause = 0 if others else random.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(2 * self._ceiling, self._longest_pause)
        self._retries -= 1
        soonest = time.monotonic() + self.pause + _MIN_ATTEMPT_SECONDS
        if self._retries < 0 or (self._deadline and soonest > self._deadline):
            raise error from None


@contextlib.contextmanager
def until_ready(replicas: Replicas, timeout: float) -> Iterator[Attempts]:
    try:
        yield Attempts(replicas, max(timeout, _MIN_ATTEMPT_SECONDS), math.inf, longest_pause=0.05)
    except (UnavailableError, DeadlineExceededError) as error:
        raise UnavailableError(f"Not ready after {timeout:g} s. {error}") from None
