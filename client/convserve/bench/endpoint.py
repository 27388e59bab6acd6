"""How the tester talks to a server. Another protocol needs only another Endpoint."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Protocol

import grpc

from convserve import wire
from convserve.errors import InvalidImageError
from convserve_proto import MAX_MESSAGE_BYTES, SERVICE_NAME
from convserve_proto.v1 import classifier_pb2 as pb

_NEARLY = 0.8
_STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}


class Reply(NamedTuple):
    """An image's best class, and whatever else the protocol tells."""

    best: int
    rivals: tuple[int, ...] = ()  # The classes that are nearly as probable.
    label: str = ""
    served: tuple[str, int, str, str] | None = None  # Model, version, precision, device.
    batch_size: int = 0
    stages_ms: tuple[float, float, float] = (0, 0, 0)  # Queue, decode, inference.


class Failure(NamedTuple):
    status: str  # A gRPC status's name.
    message: str


# Takes an encoded request and a timeout. Gives an outcome for each image, or the call's failure.
Send = Callable[[bytes, float], Awaitable[Sequence[Reply | Failure] | Failure]]


class Endpoint(Protocol):
    """It is pickled for each of the tester's processes."""

    def encode(self, images: Sequence[bytes]) -> bytes: ...

    def connect(self) -> contextlib.AbstractAsyncContextManager[Send]: ...


@dataclass(frozen=True)
class ConvserveEndpoint:
    """Classify for one image a call, and ClassifyBatch for more."""

    target: str
    model: str | None
    batched: bool
    pixels: int | None = None  # The side of square RGB pixels, if that is what images are.

    def encode(self, images: Sequence[bytes]) -> bytes:
        query, messages = pb.Query(model=self.model), [self._message(data) for data in images]
        request = (
            pb.ClassifyBatchRequest(query=query, images=messages)
            if self.batched
            else pb.ClassifyRequest(query=query, image=messages[0])
        )
        if request.ByteSize() > MAX_MESSAGE_BYTES:
            raise InvalidImageError(
                f"{len(images)} of these images exceed a call's {MAX_MESSAGE_BYTES >> 20} MiB. "
                "Send fewer in each."
            )
        return request.SerializeToString()

    def _message(self, data: bytes) -> pb.Image:
        if side := self.pixels:
            return pb.Image(pixels=pb.Pixels(height=side, width=side, channels=3, data=data))
        return pb.Image(encoded=data)

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        method = f"/{SERVICE_NAME}/{'ClassifyBatch' if self.batched else 'Classify'}"
        # A retry would hide an error from the count.
        options = [*wire.channel_options(self.target), ("grpc.enable_retries", 0)]
        async with grpc.aio.insecure_channel(self.target, options) as channel:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)

            async def send(request: bytes, timeout: float) -> Sequence[Reply | Failure] | Failure:
                try:
                    response = await call(request, timeout=timeout)
                except grpc.aio.AioRpcError as error:
                    return Failure(error.code().name, error.details() or "")
                if not self.batched:
                    return [_reply(pb.Classification.FromString(response))]
                return [
                    Failure(_STATUS_NAMES[outcome.error.code], outcome.error.message)
                    if outcome.HasField("error")
                    else _reply(outcome.classification)
                    for outcome in pb.ClassifyBatchResponse.FromString(response).outcomes
                ]

            yield send


def reply_of(classes: Sequence[int], probabilities: Sequence[float]) -> Reply:
    """For a protocol that tells no more than the ranked classes."""
    return Reply(classes[0], _rivals(zip(classes, probabilities, strict=True)))


def _rivals(ranked: Iterator[tuple[int, float]]) -> tuple[int, ...]:
    _, best = next(ranked)
    return tuple(index for index, _ in takewhile(lambda pair: pair[1] >= _NEARLY * best, ranked))


def _reply(message: pb.Classification) -> Reply:
    best, timing = message.predictions[0], message.timing
    return Reply(
        best.index,
        _rivals((p.index, p.probability) for p in message.predictions),
        best.label,
        (message.model, message.version, message.precision, message.device),
        message.batch_size,
        (timing.queue_ms, timing.decode_ms, timing.inference_ms),
    )
