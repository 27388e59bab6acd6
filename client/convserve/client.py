"""The blocking client."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Literal, Self, overload

import grpc

from convserve._transport import wire
from convserve._transport.bulk import Bulk, Event, stream_ended
from convserve._transport.retry import DEFAULT_RETRIES, Attempts, Replicas, until_ready
from convserve._transport.route import DEFAULT_TARGET, Route, Target, Tls
from convserve._transport.stubs import Stubs
from convserve.arguments import DEFAULT_TIMEOUT, READY_TIMEOUT, check_iterable
from convserve.errors import ConvserveError
from convserve.feed import Fed, Feed
from convserve.images import ImageLike
from convserve.results import ModelInfo, Result
from convserve_proto import DEFAULT_TOP_K
from convserve_proto.v1 import classifier_pb2 as pb

_CANCEL_SECONDS = 1  # A canceled call ends at once, unless Python is exiting.


class Client:
    """Calls one convserve server, or several in turn. It is safe to share between threads.

    Timeouts are in seconds, and cover a call with all its retries.
    """

    def __init__(
        self,
        target: Target = DEFAULT_TARGET,
        *,
        tls: Tls | bool | None = None,
        api_key: str | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self._replicas = Replicas(Route(target, tls, api_key), retries)
        self._stubs = Stubs(self._replicas.route, grpc)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._stubs.release():
            channel.close()

    def wait_ready(self, timeout: float = READY_TIMEOUT) -> None:
        """Returns once the server has loaded its models, or raises UnavailableError."""
        with until_ready(self._replicas, timeout) as attempts:
            self._call("ListModels", pb.ListModelsRequest(), attempts)

    def list_models(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> list[ModelInfo]:
        attempts = Attempts(self._replicas, timeout)
        return wire.models_of(self._call("ListModels", pb.ListModelsRequest(), attempts))

    def labels(
        self,
        model: str | None = None,
        *,
        version: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> list[str]:
        """Returns a model's class names, in class order."""
        request = wire.labels_request(model, version)
        return list(self._call("ListLabels", request, Attempts(self._replicas, timeout)).labels)

    def classify(
        self,
        image: ImageLike,
        model: str | None = None,
        *,
        version: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        embedding: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Result:
        """Classifies one image: a path, bytes, a binary file, a PIL image or a uint8 array."""
        request = pb.ClassifyRequest(
            query=wire.query(model, version, top_k, embedding), image=wire.to_message(image)
        )
        return wire.result_of(self._call("Classify", request, Attempts(self._replicas, timeout)))

    @overload
    def classify_many(
        self,
        images: Iterable[ImageLike],
        model: str | None = ...,
        *,
        version: int | None = ...,
        top_k: int = ...,
        embedding: bool = ...,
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
        embedding: bool = ...,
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
        embedding: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        return_exceptions: bool = False,
    ) -> Generator[Result | ConvserveError, None, None]:
        """Yields a result for each image, in order. It reads `images` only a limited way ahead.

        An invalid image raises its error when its turn comes. With `return_exceptions`, the error
        is yielded instead. A failure of the whole call is always raised. `timeout` limits the wait
        for each reply, and for a restarting server, to which the unanswered images are resent.
        """
        check_iterable(images)
        bulk = Bulk(
            wire.query(model, version, top_k, embedding), return_exceptions, self._replicas, timeout
        )
        events = queue.SimpleQueue[Event]()
        return self._outcomes(bulk, Feed(images, events.put), events)

    def _call(self, method: str, request: object, attempts: Attempts) -> Any:
        while True:
            with attempts as (replica, seconds):
                return self._stubs.start(replica, method, request, seconds)
            time.sleep(attempts.pause)

    def _outcomes(
        self, bulk: Bulk, feed: Feed, events: queue.SimpleQueue[Event]
    ) -> Generator[Result | ConvserveError, None, None]:
        stream: _Stream | None = None
        try:
            while bulk.read_ahead.unfinished():
                if events.empty():
                    bulk.read_ahead.ask(feed)
                if bulk.awaits_answers and not stream:
                    stream = _Stream(self._stubs, bulk, events.put)
                try:
                    event = events.get(timeout=bulk.time_left)
                except queue.Empty:
                    raise wire.timed_out(bulk.address) from None
                if isinstance(event, Fed):
                    bulk.add(event)
                    if stream:
                        stream.send_more()
                elif isinstance(event, ConvserveError):
                    if stream:
                        stream.close()
                    stream = None
                    time.sleep(bulk.pause_after(event))
                else:
                    bulk.receive(event)
                yield from bulk.ready()
        finally:
            if stream:
                stream.close()
            feed.close()


class _Stream:
    """One ClassifyStream call. It posts each response, and finally the error that ended it."""

    def __init__(self, stubs: Stubs, bulk: Bulk, post: Callable[[Event], None]) -> None:
        more = self._more = queue.SimpleQueue[bool]()
        replica, next_request = bulk.new_stream()

        def send() -> Iterator[pb.ClassifyBatchRequest]:  # gRPC runs this in its own thread.
            yield from iter(next_request, None)
            while more.get():
                yield from iter(next_request, None)

        def receive() -> None:
            try:
                with wire.own_errors(bulk.address):
                    for response in call:
                        post(response)
                post(stream_ended(bulk.address))
            except ConvserveError as error:
                # gRPC raises the call object itself. In a reference cycle it could live until
                # Python exits, and its finalizer would then wait forever for a lock that a stopped
                # daemon thread holds.
                call.__traceback__ = error.__cause__ = error.__context__ = None
                post(error.with_traceback(None))

        call = self._call = stubs.start(replica, "ClassifyStream", send())
        self._receiver = threading.Thread(target=receive, name="convserve-receive", daemon=True)
        self._receiver.start()

    def send_more(self) -> None:
        self._more.put(True)

    def close(self) -> None:
        self._call.cancel()
        self._more.put(False)
        self._receiver.join(_CANCEL_SECONDS)
