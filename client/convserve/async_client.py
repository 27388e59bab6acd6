"""The asyncio client."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from typing import Any, Literal, Self, overload

import grpc

from convserve._transport import wire
from convserve._transport.bulk import Bulk, Event, stream_ended
from convserve._transport.retry import DEFAULT_RETRIES, Attempts, Replicas, until_ready
from convserve._transport.route import DEFAULT_TARGET, Route, Target, Tls
from convserve._transport.stubs import Stubs
from convserve.arguments import DEFAULT_TIMEOUT, READY_TIMEOUT, check_iterable
from convserve.errors import ConvserveError
from convserve.feed import AsyncFeed, Fed, Feed, without_blocking
from convserve.images import ImageLike
from convserve.results import ModelInfo, Result
from convserve_proto import DEFAULT_TOP_K
from convserve_proto.v1 import classifier_pb2 as pb

Images = Iterable[ImageLike] | AsyncIterable[ImageLike]


class AsyncClient:
    """`Client` for asyncio, with the same methods. Use each instance on only one event loop."""

    def __init__(
        self,
        target: Target = DEFAULT_TARGET,
        *,
        tls: Tls | bool | None = None,
        api_key: str | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self._replicas = Replicas(Route(target, tls, api_key), retries)
        self._stubs = Stubs(self._replicas.route, grpc.aio)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        for channel in self._stubs.release():
            await channel.close(None)

    async def wait_ready(self, timeout: float = READY_TIMEOUT) -> None:
        with until_ready(self._replicas, timeout) as attempts:
            await self._call("ListModels", pb.ListModelsRequest(), attempts)

    async def list_models(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> list[ModelInfo]:
        attempts = Attempts(self._replicas, timeout)
        return wire.models_of(await self._call("ListModels", pb.ListModelsRequest(), attempts))

    async def labels(
        self,
        model: str | None = None,
        *,
        version: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> list[str]:
        """Returns a model's class names, in class order."""
        request = wire.labels_request(model, version)
        reply = await self._call("ListLabels", request, Attempts(self._replicas, timeout))
        return list(reply.labels)

    async def classify(
        self,
        image: ImageLike,
        model: str | None = None,
        *,
        version: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        embedding: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Result:
        query = wire.query(model, version, top_k, embedding)
        message = await without_blocking(wire.to_message, image)
        request = pb.ClassifyRequest(query=query, image=message)
        attempts = Attempts(self._replicas, timeout)
        return wire.result_of(await self._call("Classify", request, attempts))

    @overload
    def classify_many(
        self,
        images: Images,
        model: str | None = ...,
        *,
        version: int | None = ...,
        top_k: int = ...,
        embedding: bool = ...,
        timeout: float | None = ...,
        return_exceptions: Literal[False] = ...,
    ) -> AsyncGenerator[Result, None]: ...

    @overload
    def classify_many(
        self,
        images: Images,
        model: str | None = ...,
        *,
        version: int | None = ...,
        top_k: int = ...,
        embedding: bool = ...,
        timeout: float | None = ...,
        return_exceptions: bool,
    ) -> AsyncGenerator[Result | ConvserveError, None]: ...

    def classify_many(
        self,
        images: Images,
        model: str | None = None,
        *,
        version: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        embedding: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Result | ConvserveError, None]:
        """Like `Client.classify_many`, for `async for`. `images` may also be an async iterable."""
        check_iterable(images)
        bulk = Bulk(
            wire.query(model, version, top_k, embedding), return_exceptions, self._replicas, timeout
        )
        return self._outcomes(bulk, images)

    async def _call(self, method: str, request: object, attempts: Attempts) -> Any:
        while True:
            with attempts as (replica, seconds):
                return await self._stubs.start(replica, method, request, seconds)
            await asyncio.sleep(attempts.pause)

    async def _outcomes(
        self, bulk: Bulk, images: Images
    ) -> AsyncGenerator[Result | ConvserveError, None]:
        events = asyncio.Queue[Event]()
        feed: Feed | AsyncFeed
        if isinstance(images, AsyncIterable):
            feed = AsyncFeed(images, events.put_nowait)
        else:
            call_soon = asyncio.get_running_loop().call_soon_threadsafe
            feed = Feed(images, lambda fed: call_soon(events.put_nowait, fed), may_block=False)
        stream: _Stream | None = None
        try:
            while bulk.read_ahead.unfinished():
                bulk.read_ahead.ask(feed)
                if bulk.awaits_answers and not stream:
                    stream = _Stream(self._stubs, bulk, events.put_nowait)
                event = await _next(events, bulk) if events.empty() else events.get_nowait()
                if isinstance(event, Fed):
                    bulk.add(event)
                    if stream:
                        stream.more.set()
                elif isinstance(event, ConvserveError):
                    if stream:
                        stream.close()
                    stream = None
                    await asyncio.sleep(bulk.pause_after(event))
                else:
                    bulk.receive(event)
                for outcome in bulk.ready():
                    yield outcome
        finally:
            if stream:
                stream.close()
            feed.close()


class _Stream:
    """One ClassifyStream call. It posts each response, and finally the error that ended it."""

    def __init__(self, stubs: Stubs, bulk: Bulk, post: Callable[[Event], None]) -> None:
        self.more = asyncio.Event()  # Set it when there is more to send.
        replica, next_request = bulk.new_stream()

        async def send() -> None:
            # A write fails only if the call has failed, and `receive` then reports why.
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                while True:
                    self.more.clear()
                    while request := next_request():
                        await call.write(request)
                    await self.more.wait()

        async def receive() -> None:
            try:
                with wire.own_errors(bulk.address):
                    while (response := await call.read()) is not grpc.aio.EOF:
                        post(response)
                post(stream_ended(bulk.address))
            except ConvserveError as error:
                post(error)

        call = stubs.start(replica, "ClassifyStream", None)
        self._work = asyncio.create_task(send()), asyncio.create_task(receive()), call

    def close(self) -> None:
        for work in self._work:
            work.cancel()


async def _next(events: asyncio.Queue[Event], bulk: Bulk) -> Event:
    try:
        async with asyncio.timeout(bulk.time_left):
            return await events.get()
    except TimeoutError:
        raise wire.timed_out(bulk.address) from None
