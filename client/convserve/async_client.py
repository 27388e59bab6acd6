"""The asyncio client."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, Literal, Self, overload

import grpc

from convserve._transport import wire
from convserve._transport.bulk import Bulk, stream_ended
from convserve._transport.retry import DEFAULT_RETRIES, Attempts, Replicas, until_ready
from convserve._transport.route import DEFAULT_TARGET, Route, Target, Tls
from convserve._transport.stubs import Stubs
from convserve.arguments import DEFAULT_TIMEOUT, READY_TIMEOUT, check_iterable
from convserve.errors import ConvserveError
from convserve.images import ImageLike
from convserve.results import ModelInfo, Result
from convserve_proto import DEFAULT_TOP_K
from convserve_proto.v1 import classifier_pb2 as pb

Images = Iterable[ImageLike] | AsyncIterable[ImageLike]
_Responses = asyncio.Queue[pb.ClassifyBatchResponse | ConvserveError]


class AsyncClient:
    """`Client` for asyncio, with the same methods. It belongs to the loop that first uses it."""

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
        # Reading a file or decoding a PIL image would hold up the loop.
        quick = isinstance(image, bytes)
        message = (
            wire.to_message(image) if quick else await asyncio.to_thread(wire.to_message, image)
        )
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
        """For `async for`. `images` may be an async iterable too."""
        check_iterable(images)
        bulk = Bulk(
            wire.query(model, version, top_k, embedding), return_exceptions, self._replicas, timeout
        )
        source = aiter(images) if isinstance(images, AsyncIterable) else _as_async(images)
        return self._streams(bulk, source)

    async def _call(self, method: str, request: object, attempts: Attempts) -> Any:
        while True:
            with attempts as (replica, seconds):
                return await self._stubs.start(replica, method, request, seconds)
            await asyncio.sleep(attempts.pause)

    async def _streams(
        self, bulk: Bulk, images: AsyncIterator[ImageLike]
    ) -> AsyncGenerator[Result | ConvserveError, None]:
        while bulk.unfinished():
            with self._stream(bulk) as (more, responses):
                while bulk.unfinished():
                    if bulk.has_room and responses.empty():
                        await _add_next(bulk, images)
                        more.set()
                    elif isinstance(response := await _next(responses, bulk), ConvserveError):
                        await asyncio.sleep(bulk.pause_after(response))
                        break
                    else:
                        bulk.receive(response)
                    for outcome in bulk.ready():
                        yield outcome

    @contextlib.contextmanager
    def _stream(self, bulk: Bulk) -> Iterator[tuple[asyncio.Event, _Responses]]:
        """Yields the sign that there is more to send, and the responses, which end in an error."""
        more, responses = asyncio.Event(), _Responses()
        replica, next_request = bulk.new_stream()

        async def send() -> None:
            # A write fails only when the call has, and reading then gives the reason.
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                while True:
                    more.clear()
                    while request := next_request():
                        await call.write(request)
                    await more.wait()

        async def receive() -> None:
            try:
                with wire.own_errors(bulk.address):
                    while (response := await call.read()) is not grpc.aio.EOF:
                        responses.put_nowait(response)
                responses.put_nowait(stream_ended(bulk.address))
            except ConvserveError as error:
                responses.put_nowait(error)

        call = self._stubs.start(replica, "ClassifyStream", None)
        tasks = asyncio.create_task(send()), asyncio.create_task(receive())
        try:
            yield more, responses
        finally:
            for work in (*tasks, call):
                work.cancel()


async def _add_next(bulk: Bulk, images: AsyncIterator[ImageLike]) -> None:
    try:
        image = await anext(images)
    except Exception as reason:
        return bulk.end(reason)
    if isinstance(image, bytes):
        bulk.add(image)
    else:
        await asyncio.to_thread(bulk.add, image)


async def _next(responses: _Responses, bulk: Bulk) -> pb.ClassifyBatchResponse | ConvserveError:
    try:
        async with asyncio.timeout(bulk.timeout):
            return await responses.get()
    except TimeoutError:
        raise wire.timed_out(bulk.address) from None


async def _as_async(images: Iterable[ImageLike]) -> AsyncIterator[ImageLike]:
    for image in images:
        yield image
