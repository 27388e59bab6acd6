"""A client's gRPC channels."""

import os
import threading
from types import ModuleType
from typing import Any

from convserve._transport.route import Route
from convserve.errors import ConvserveError
from convserve_proto.v1.classifier_pb2_grpc import ClassifierStub

_CLOSED = -1


class Stubs:
    """Opens the channels at the first call in each process.

    An asyncio channel is tied to the loop that is running when it is created, and a forked child
    must not use its parent's connections.
    """

    def __init__(self, route: Route, api: ModuleType) -> None:
        self._route, self._api = route, api
        self._channels: list[Any] = []
        self._stubs: list[ClassifierStub] = []
        self._opening = threading.Lock()
        self._pid = 0  # The process that opened the channels, or _CLOSED.

    def start(
        self, replica: int, method: str, request: object, timeout: float | None = None
    ) -> Any:
        if self._pid != os.getpid():
            self._open()
        call = getattr(self._stubs[replica], method)
        return call(request, timeout=timeout, metadata=self._route.headers)

    def release(self) -> list[Any]:
        """Refuses further calls, and returns the channels that this process must close."""
        channels = self._channels if self._pid == os.getpid() else []
        self._pid = _CLOSED
        return channels

    def _open(self) -> None:
        with self._opening:
            if self._pid == _CLOSED:
                raise ConvserveError("The client has been closed. Create a new one.")
            if self._pid != os.getpid():
                self._channels = self._route.channels(self._api)
                self._stubs = [ClassifierStub(channel) for channel in self._channels]
                self._pid = os.getpid()
