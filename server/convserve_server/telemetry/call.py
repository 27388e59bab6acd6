"""One request on its way through the server, and the record of how it ended."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar, Self

from convserve_server.errors import InternalError, RequestError
from convserve_server.telemetry import logs
from convserve_server.telemetry.series import NO_MODEL
from convserve_server.telemetry.traces import Step, Tracer

log = logging.getLogger(__name__)

REQUEST_ID = "x-request-id"
_CLOCK_SLACK = 0.02  # The caller's deadline passes a little before ours.


def request_id(headers: Mapping[str, str]) -> str:
    """The id that the caller sent, made safe for a header and for a line of the log."""
    given = headers.get(REQUEST_ID, "")
    return given and re.sub("[^!-~]", "_", given[:200])


class Call:
    """As a context manager it counts the request, and lets no unforeseen error reach the caller."""

    tracer: ClassVar[Tracer | None] = None

    def __init__(
        self,
        api: str,
        headers: Mapping[str, str] = MappingProxyType({}),
        timeout: float | None = None,
    ) -> None:
        self.series = NO_MODEL  # Replaced by those of its model version, once that is found.
        self.status = "OK"  # For a protocol that sends an error as an ordinary response.
        self.stream: Hashable = None  # Identifies its stream, if it is part of one.
        self.stages: Callable[[], Sequence[Step]] = tuple
        self._api, self._headers, self._started = api, headers, time.perf_counter()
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
            log.error(
                "A request failed.", exc_info=error, extra={"request_id": request_id(self._headers)}
            )
            self.record(InternalError.status)
            raise InternalError from None

    def record(self, status: str) -> None:
        ended = time.perf_counter()
        self.series.requests[self._api, status] += 1
        if status == "OK":
            self.series.request_seconds.observe(ended - self._started)
        if self.tracer or logs.REQUESTS.isEnabledFor(logging.INFO):
            self._report(status, ended)

    def _report(self, status: str, ended: float) -> None:
        model, version = self.series.model, self.series.version
        facts: dict[str, str | int] = {"api": self._api, "model": model, "status": status}
        if version:
            facts["version"] = int(version)
        if given := request_id(self._headers):
            facts["request_id"] = given
        if self.tracer:
            whole = Step(f"classify {model}".strip(), self._started, ended)
            facts["trace_id"] = self.tracer.record(self._headers, whole, self.stages(), facts)
        ms = round((ended - self._started) * 1000, 2)
        line = f"{self._api} {model} {status} {ms} ms {given}".rstrip()
        logs.REQUESTS.info("%s", line, extra={**facts, "ms": ms})
