"""The blocking client."""

import queue
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Literal, Self, overload

import grpc

from convserve import wire
from convserve.bulk import Bulk, check_iterable, stream_ended
from convserve.errors import ConvserveError
from convserve.images import ImageLike, to_message
from convserve.results import ModelInfo, Result
from convserve_proto import DEFAULT_TOP_K
from convserve_proto.v1 import classifier_pb2 as pb
from convserve_proto.v1.classifier_pb2_grpc import ClassifierStub


class Client:
    """A connection to a convserve server. Threads may share it. Timeouts are in seconds."""

    def __init__(self, target: str = wire.DEFAULT_TARGET) -> None:
        self._target = target
        self._channel = grpc.insecure_channel(target, wire.channel_options(target))
        self._stub = ClassifierStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def wait_ready(self, timeout: float = wire.READY_TIMEOUT) -> None:
        """Returns once the server has loaded its models, or raises UnavailableError."""
        patience = wire.Patience(timeout)
        while True:
            with patience.attempt() as seconds:
                self.list_models(timeout=seconds)
                return
            time.sleep(patience.PAUSE)

    def list_models(self, *, timeout: float | None = wire.DEFAULT_TIMEOUT) -> list[ModelInfo]:
        with wire.own_errors(self._target):
            return wire.models_of(self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout))

    def classify(
        self,
        image: ImageLike,
        model: str | None = None,
        *,
        version: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        timeout: float | None = wire.DEFAULT_TIMEOUT,
    ) -> Result:
        """Classifies a path, a file's bytes, a PIL image, or a uint8 array with channels last."""
        request = pb.ClassifyRequest(
            query=wire.query(model, version, top_k), image=to_message(image)
        )
        with wire.own_errors(self._target):
            return wire.result_of(self._stub.Classify(request, timeout=timeout))

    @overload
    def classify_many(
        self,
        images: Iterable[ImageLike],
        model: str | None = ...,
        *,
        version: int | None = ...,
        top_k: int = ...,
        timeout: float | None = ...,
        return_exceptions: Literal[False] = ...,
    ) -> Generator[Result, None, None]: ...

    @overload
    def classify_many(
        self,
        images: Iterable[ImageLike],
        model: str | None = ...,
        *,
        version: int | None = ...,
        top_k: int = ...,
        timeout: float | None = ...,
        return_exceptions: bool,
    ) -> Generator[Result | ConvserveError, None, None]: ...

    def classify_many(
        self,
        images: Iterable[ImageLike],
        model: str | None = None,
        *,
        version: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        timeout: float | None = wire.DEFAULT_TIMEOUT,
        return_exceptions: bool = False,
    ) -> Generator[Result | ConvserveError, None, None]:
        """Yields a result for each image, in order, reading only a bounded way ahead.

        A bad image raises in its turn or, with `return_exceptions`, its error is yielded. A
        failure of the whole call always raises. `timeout` bounds the wait for each next reply.
        """
        check_iterable(images)
        bulk = Bulk(wire.query(model, version, top_k), return_exceptions)
        return self._stream(bulk, iter(images), timeout)

    def _stream(
        self, bulk: Bulk, images: Iterator[ImageLike], timeout: float | None
    ) -> Generator[Result | ConvserveError, None, None]:
        # gRPC sends from a thread of its own, but `images` is only ever read from the caller's.
        more: queue.SimpleQueue[bool] = queue.SimpleQueue()
        responses: queue.SimpleQueue[pb.ClassifyBatchResponse | ConvserveError] = (
            queue.SimpleQueue()
        )

        def send() -> Iterator[pb.ClassifyBatchRequest]:
            while more.get():
                yield from iter(bulk.next_request, None)

        def receive() -> None:
            try:
                with wire.own_errors(self._target):
                    for response in call:
                        responses.put(response)
                responses.put(stream_ended(self._target))
            except ConvserveError as error:
                responses.put(error)

        call = self._stub.ClassifyStream(send())
        threading.Thread(target=receive, name="convserve-receive", daemon=True).start()
        try:
            while bulk.unfinished():
                if bulk.has_room and responses.empty():
                    try:
                        bulk.add(next(images))
                    except Exception as reason:
                        bulk.end(reason)
                    more.put(True)
                else:
                    try:
                        bulk.receive(responses.get(timeout=timeout))
                    except queue.Empty:
                        raise wire.timed_out(self._target) from None
                yield from bulk.ready()
        finally:
            call.cancel()
            more.put(False)
