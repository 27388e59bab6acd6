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
    """Made at a process's first call, as a channel is tied to the running loop, and to its
    process: a forked child must not use its parent's connections.
    """

    def __init__(self, route: Route, api: ModuleType) -> None:
        self._route, self._api = route, api
        self._channels: list[Any] = []
        self._stubs: list[ClassifierStub] = []
        self._opening, self._pid = threading.Lock(), 0

    def start(
        self, replica: int, method: str, request: object, timeout: float | None = None
    ) -> Any:
        if self._pid != os.getpid():
            self._open()
        call = getattr(self._stubs[replica], method)
        return call(request, timeout=timeout, metadata=self._route.headers)

    def release(self) -> list[Any]:
        """The channels that are this process's to close."""
        channels, self._pid = self._channels if self._pid == os.getpid() else [], _CLOSED
        return channels

    def _open(self) -> None:
        with self._opening:
            if self._pid == _CLOSED:
                raise ConvserveError("The client has been closed. Make a new one.")
            if self._pid != os.getpid():
                self._channels = self._route.channels(self._api)
                self._stubs = [ClassifierStub(channel) for channel in self._channels]
                self._pid = os.getpid()
