"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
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

Images = Iterable[ImageLike] | AsyncIterable[ImageLike]


class AsyncClient:
    """`Client` for asyncio, with the same methods. It belongs to the loop that first uses it."""

    def __init__(self, target: str = wire.DEFAULT_TARGET) -> None:
        self._target, self._options = target, wire.channel_options(target)
        self._connection: tuple[grpc.aio.Channel, ClassifierStub] | None = None

    @property
    def _stub(self) -> ClassifierStub:
        if self._connection is None:  # Made late, as a channel is tied to the running loop.
            channel = grpc.aio.insecure_channel(self._target, self._options)
            self._connection = channel, ClassifierStub(channel)
        return self._connection[1]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._connection:
            (channel, _), self._connection = self._connection, None
            await channel.close(None)

    async def wait_ready(self, timeout: float = wire.READY_TIMEOUT) -> None:
        patience = wire.Patience(timeout)
        while True:
            with patience.attempt() as seconds:
                await self.list_models(timeout=seconds)
                return
            await asyncio.sleep(patience.PAUSE)

    async def list_models(self, *, timeout: float | None = wire.DEFAULT_TIMEOUT) -> list[ModelInfo]:
        with wire.own_errors(self._target):
            reply = await self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout)
        return wire.models_of(reply)

    async def classify(
        self,
        image: ImageLike,
        model: str | None = None,
        *,
        version: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        timeout: float | None = wire.DEFAULT_TIMEOUT,
    ) -> Result:
        query = wire.query(model, version, top_k)
        # Reading a file or decoding a PIL image would hold up the loop.
        quick = isinstance(image, bytes)
        message = to_message(image) if quick else await asyncio.to_thread(to_message, image)
        request = pb.ClassifyRequest(query=query, image=message)
        with wire.own_errors(self._target):
            return wire.result_of(await self._stub.Classify(request, timeout=timeout))

    @overload
    def classify_many(
        self,
        images: Images,
        model: str | None = ...,
        *,
        version: int | None = ...,
        top_k: int = ...,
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
        timeout: float | None = wire.DEFAULT_TIMEOUT,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Result | ConvserveError, None]:
        """For `async for`. `images` may be an async iterable too."""
        check_iterable(images)
        bulk = Bulk(wire.query(model, version, top_k), return_exceptions)
        source = aiter(images) if isinstance(images, AsyncIterable) else _as_async(images)
        return self._stream(bulk, source, timeout)

    async def _stream(
        self, bulk: Bulk, images: AsyncIterator[ImageLike], timeout: float | None
    ) -> AsyncGenerator[Result | ConvserveError, None]:
        more: asyncio.Queue[bool] = asyncio.Queue()
        responses: asyncio.Queue[pb.ClassifyBatchResponse | ConvserveError] = asyncio.Queue()

        async def send() -> AsyncIterator[pb.ClassifyBatchRequest]:
            while await more.get():
                while request := bulk.next_request():
                    yield request

        async def receive() -> None:
            try:
                with wire.own_errors(self._target):
                    async for response in call:
                        responses.put_nowait(response)
                responses.put_nowait(stream_ended(self._target))
            except ConvserveError as error:
                responses.put_nowait(error)

        call = self._stub.ClassifyStream(send())
        receiver = asyncio.create_task(receive())
        try:
            while bulk.unfinished():
                if bulk.has_room and responses.empty():
                    try:
                        image = await anext(images)
                    except Exception as reason:
                        bulk.end(reason)
                        continue
                    if isinstance(image, bytes):
                        bulk.add(image)
                    else:
                        await asyncio.to_thread(bulk.add, image)
                    more.put_nowait(True)
                else:
                    try:
                        async with asyncio.timeout(timeout):
                            bulk.receive(await responses.get())
                    except TimeoutError:
                        raise wire.timed_out(self._target) from None
                for outcome in bulk.ready():
                    yield outcome
        finally:
            receiver.cancel()
            call.cancel()
            more.put_nowait(False)


async def _as_async(images: Iterable[ImageLike]) -> AsyncIterator[ImageLike]:
    for image in images:
        yield image
