"""The convserve.v1 gRPC API, as an adapter over the service."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, NoReturn

import grpc

from convserve_models.imaging import ImageSource, RawImage
from convserve_proto.v1 import classifier_pb2 as pb
from convserve_proto.v1.classifier_pb2_grpc import ClassifierServicer
from convserve_server import errors
from convserve_server.model import Answer, Outcome
from convserve_server.service import Service

_Context = grpc.aio.ServicerContext[Any, Any]
_Reply = asyncio.Future[list[Outcome]]

_STATUS = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.QueueFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.NotReadyError: grpc.StatusCode.UNAVAILABLE,
    errors.InternalError: grpc.StatusCode.INTERNAL,
}


class Classifier(ClassifierServicer):
    def __init__(self, service: Service, cores: int) -> None:
        self._service = service
        # How many of a stream's requests may await their response: enough one-image requests to
        # keep every core busy, yet so few that one stream does not fill the queue.
        self._stream_depth = max(16, 4 * cores)

    async def Classify(self, request: pb.ClassifyRequest, context: _Context) -> pb.Classification:
        try:
            (outcome,) = await (await self._submit(request.query, [request.image]))
        except errors.RequestError as error:
            outcome = error
        if isinstance(outcome, errors.RequestError):
            await _abort(context, outcome)
        return _fill(pb.Classification(), outcome)

    async def ClassifyBatch(
        self, request: pb.ClassifyBatchRequest, context: _Context
    ) -> pb.ClassifyBatchResponse:
        try:
            return _response(await (await self._submit(request.query, request.images)))
        except errors.RequestError as error:
            await _abort(context, error)

    async def ClassifyStream(
        self, requests: AsyncIterator[pb.ClassifyBatchRequest], context: _Context
    ) -> None:
        replies: asyncio.Queue[_Reply | None] = asyncio.Queue()
        room = asyncio.Semaphore(self._stream_depth)

        async def read_ahead() -> None:
            try:
                async for request in requests:
                    await room.acquire()
                    replies.put_nowait(await self._submit(request.query, request.images, wait=True))
            finally:
                replies.put_nowait(None)

        reader = asyncio.create_task(read_ahead())
        try:
            while reply := await replies.get():
                await context.write(_response(await reply))
                room.release()
            await reader  # A refused request ends the call once those before it are answered.
        except errors.RequestError as error:
            await _abort(context, error)
        finally:
            reader.cancel()
            while not replies.empty():
                if reply := replies.get_nowait():
                    reply.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: _Context
    ) -> pb.ListModelsResponse:
        try:
            models = self._service.repository.models
        except errors.RequestError as error:
            await _abort(context, error)
        return pb.ListModelsResponse(
            models=[
                pb.ModelInfo(
                    name=model.name,
                    version=model.version,
                    precision=model.engine.precision,
                    device=model.engine.device,
                    classes=len(model.labels),
                    input_height=model.preprocessing.height,
                    input_width=model.preprocessing.width,
                    input_channels=model.preprocessing.channels,
                )
                for model in models
            ]
        )

    async def _submit(
        self, query: pb.Query, images: Iterable[pb.Image], wait: bool = False
    ) -> _Reply:
        sources = [_source(image) for image in images]
        return await self._service.submit(query.model, query.version, query.top_k, sources, wait)


async def _abort(context: _Context, error: errors.RequestError) -> NoReturn:
    await context.abort(_STATUS[type(error)], str(error))


def _source(image: pb.Image) -> ImageSource:
    if image.HasField("pixels"):
        pixels = image.pixels
        return RawImage(pixels.height, pixels.width, pixels.channels, pixels.data)
    return image.encoded


def _response(outcomes: list[Outcome]) -> pb.ClassifyBatchResponse:
    response = pb.ClassifyBatchResponse()
    for outcome in outcomes:
        if isinstance(outcome, Answer):
            _fill(response.outcomes.add().classification, outcome)
        else:
            code, _ = _STATUS[type(outcome)].value
            response.outcomes.add(error=pb.Error(code=code, message=str(outcome)))
    return response


def _fill(message: pb.Classification, answer: Answer) -> pb.Classification:
    model, timing = answer.model, message.timing
    for index, probability in zip(answer.classes, answer.probabilities, strict=True):
        message.predictions.add(index=index, label=model.labels[index], probability=probability)
    message.model, message.version = model.name, model.version
    message.precision, message.device = model.engine.precision, model.engine.device
    message.batch_size = answer.batch_size
    timing.queue_ms, timing.decode_ms = answer.queue_ms, answer.decode_ms
    timing.inference_ms = answer.inference_ms
    return message
