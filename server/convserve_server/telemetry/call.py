"""One request on its way through the server, and the record of how it ended."""

import asyncio
import logging
import math
import time
from typing import Self

from convserve_server.errors import InternalError, RequestError
from convserve_server.telemetry import logs, metrics

log = logging.getLogger(__name__)

_CLOCK_SLACK = 0.02  # The caller's deadline passes a little before ours.


class Call:
    """As a context manager it counts the request, and lets no unforeseen error reach the caller."""

    def __init__(self, api: str, timeout: float | None = None, patient: bool = False) -> None:
        self.model = ""  # Set once it is known to be one that is served.
        self.status = "OK"  # For a protocol that sends an error as an ordinary response.
        self.patient = patient  # It waits for room in the queue, instead of being refused.
        self._api, self._started = api, time.perf_counter()
        self._deadline = self._started + (math.inf if timeout is None else timeout)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.record(self.status)
        elif isinstance(error, RequestError):
            self.record(error.status)
        elif isinstance(error, asyncio.CancelledError):
            self.record("DEADLINE_EXCEEDED" if self.seconds_left < _CLOCK_SLACK else "CANCELLED")
        elif isinstance(error, Exception):
            log.error("A request failed.", exc_info=error)
            self.record(InternalError.status)
            raise InternalError from None

    def record(self, status: str) -> None:
        seconds = time.perf_counter() - self._started
        metrics.series(metrics.REQUESTS, self._api, self.model, status).inc()
        if status == "OK" and self.model:
            metrics.series(metrics.REQUEST_SECONDS, self.model).observe(seconds)
        if logs.REQUESTS.isEnabledFor(logging.INFO):
            ms = round(seconds * 1000, 2)
            fields = {"api": self._api, "model": self.model, "status": status, "ms": ms}
            logs.REQUESTS.info("%(api)s %(model)s %(status)s %(ms)s ms", fields, extra=fields)
