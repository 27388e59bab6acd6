"""The load tester's endpoints for convserve's own gRPC and HTTP APIs."""

import contextlib
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import quote

import grpc

from convserve._transport import wire
from convserve._transport.route import Route
from convserve.bench.endpoint import Failure, Outcomes, Reply, Send, near_ties, with_tags
from convserve.bench.transports import grpc_method, http_path
from convserve.classes import ALL_CLASSES, WHITE_DOT, in_class_order, is_tagger
from convserve.errors import InvalidImageError
from convserve_proto import DEFAULT_TOP_K, MAX_MESSAGE_BYTES, SERVICE_NAME
from convserve_proto.v1 import classifier_pb2 as pb

_JSON_FACTS = ("model", "version", "precision", "device", "batch_size")
_STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}


@dataclass(frozen=True)
class GrpcEndpoint:
    """Calls Classify, or ClassifyBatch if each call contains several images."""

    route: Route
    model: str | None
    version: int | None
    batched: bool
    pixels: int | None = None  # If set, each image is raw RGB pixels of this width and height.
    tagging: bool = False  # Whether the model has a sigmoid head, so that every class is needed.

    async def with_head(self, timeout: float) -> Self:
        async with grpc_method(self.route, f"/{SERVICE_NAME}/ListModels") as call:
            response = await call(b"", timeout)
        if isinstance(response, Failure):  # The first real call reports it.
            return self
        models = pb.ListModelsResponse.FromString(response).models
        return replace(self, tagging=is_tagger(models, self.model, self.version))

    def encode(self, images: Sequence[bytes]) -> bytes:
        top_k = ALL_CLASSES if self.tagging else 0  # 0 asks for the server's default.
        query = pb.Query(model=self.model, version=self.version, top_k=top_k)
        messages = [self._message(data) for data in images]
        request = (
            pb.ClassifyBatchRequest(query=query, images=messages)
            if self.batched
            else pb.ClassifyRequest(query=query, image=messages[0])
        )
        if request.ByteSize() > MAX_MESSAGE_BYTES:
            raise InvalidImageError(
                f"A call with {len(images)} of these images is over the limit of "
                f"{MAX_MESSAGE_BYTES >> 20} MiB. Lower --images-per-call, or use smaller images."
            )
        return request.SerializeToString()

    async def class_names(self, timeout: float) -> list[str] | None:
        query = pb.Query(model=self.model, version=self.version, top_k=ALL_CLASSES)
        request = pb.ClassifyRequest(query=query, image=pb.Image(encoded=WHITE_DOT))
        async with grpc_method(self.route, f"/{SERVICE_NAME}/Classify") as call:
            if isinstance(response := await call(request.SerializeToString(), timeout), Failure):
                raise wire.status_error(str(self.route), *response)
        return _names(pb.Classification.FromString(response))

    def _message(self, data: bytes) -> pb.Image:
        if side := self.pixels:
            return pb.Image(pixels=pb.Pixels(height=side, width=side, channels=3, data=data))
        return pb.Image(encoded=data)

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        async def send(request: bytes, timeout: float) -> Outcomes:
            if isinstance(response := await call(request, timeout), Failure):
                return response
            if not self.batched:
                return [_reply(pb.Classification.FromString(response), self.tagging)]
            return [
                Failure(_STATUS_NAMES[outcome.error.code], outcome.error.message)
                if outcome.HasField("error")
                else _reply(outcome.classification, self.tagging)
                for outcome in pb.ClassifyBatchResponse.FromString(response).outcomes
            ]

        method = f"/{SERVICE_NAME}/{'ClassifyBatch' if self.batched else 'Classify'}"
        async with grpc_method(self.route, method) as call:
            yield send


@dataclass(frozen=True)
class HttpEndpoint:
    route: Route
    model: str
    version: int | None
    tagging: bool = False

    async def with_head(self, timeout: float) -> Self:
        async with http_path(self.route, "/v1/models") as call:
            response = await call(None, timeout, {})
        if isinstance(response, Failure):
            return self
        try:
            models = [
                pb.ModelInfo(
                    name=each["name"],
                    version=each["version"],
                    head=each.get("head"),
                    is_default=each.get("default"),
                )
                for each in json.loads(response[0])["models"]
            ]
        except (KeyError, TypeError, ValueError):
            details = "Its reply to /v1/models is not in convserve's format."
            raise wire.status_error(str(self.route), "UNIMPLEMENTED", details) from None
        return replace(self, tagging=is_tagger(models, self.model, self.version))

    def encode(self, images: Sequence[bytes]) -> bytes:
        if len(images) != 1:
            raise ValueError("With the protocol http, each call must contain exactly one image.")
        return images[0]

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        async def send(request: bytes, timeout: float) -> Outcomes:
            if isinstance(response := await call(request, timeout, {}), Failure):
                return response
            return [_reply(_from_json(response[0]), self.tagging)]

        top_k = ALL_CLASSES if self.tagging else DEFAULT_TOP_K
        async with http_path(self.route, self._path(top_k)) as call:
            yield send

    async def class_names(self, timeout: float) -> list[str] | None:
        async with http_path(self.route, self._path(ALL_CLASSES)) as call:
            if isinstance(response := await call(WHITE_DOT, timeout, {}), Failure):
                raise wire.status_error(str(self.route), *response)
        return _names(_from_json(response[0]))

    def _path(self, top_k: int) -> str:
        options = f"version={self.version or 0}&top_k={top_k}"
        return f"/v1/models/{quote(self.model, '')}/classify?{options}"


def _from_json(text: bytes) -> pb.Classification:
    """Reads only the fields that are needed, because a newer server may send more."""
    reply = json.loads(text)
    message = pb.Classification(**{name: reply[name] for name in _JSON_FACTS})
    message.draft = reply.get("draft", False)  # Only a model with a draft network sends it.
    for each in reply["predictions"]:
        message.predictions.add(
            index=each["index"], label=each["label"], probability=each["probability"]
        )
    for stage in ("queue_ms", "decode_ms", "inference_ms"):
        setattr(message.timing, stage, reply["timing"][stage])
    return message


def _names(message: pb.Classification) -> list[str]:
    return in_class_order((each.index, each.label) for each in message.predictions)


def _reply(message: pb.Classification, tagging: bool) -> Reply:
    best, timing = message.predictions[0], message.timing
    reply = Reply(
        best.index,
        near_ties((p.index, p.probability) for p in message.predictions),
        (message.model, message.version, message.precision, message.device),
        message.batch_size,
        (timing.queue_ms, timing.decode_ms, timing.inference_ms),
        message.draft,
    )
    if tagging:
        return with_tags(reply, [(each.index, each.probability) for each in message.predictions])
    return reply
