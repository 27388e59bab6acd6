"""Converts between the client's types and gRPC's requests, replies and errors."""

import contextlib
import re
from collections.abc import Iterator

import grpc

from convserve import errors
from convserve.arguments import check_query
from convserve.images import ImageLike, to_source
from convserve.results import ModelInfo, Prediction, Result, Timing
from convserve_proto import ImageSource, RawImage
from convserve_proto.files.credentials import KEY_VARIABLE
from convserve_proto.v1 import classifier_pb2 as pb

_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT.value[0]: errors.InvalidImageError,
    grpc.StatusCode.UNAUTHENTICATED.value[0]: errors.AuthenticationError,
    grpc.StatusCode.NOT_FOUND.value[0]: errors.ModelNotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]: errors.OverloadedError,
    grpc.StatusCode.UNAVAILABLE.value[0]: errors.UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED.value[0]: errors.DeadlineExceededError,
}


def query(model: str | None, version: int | None, top_k: int, embedding: bool = False) -> pb.Query:
    check_query(version, top_k)
    return pb.Query(model=model, version=version, top_k=min(top_k, 2**32 - 1), embedding=embedding)


def labels_request(model: str | None, version: int | None) -> pb.ListLabelsRequest:
    check_query(version, top_k=1)
    return pb.ListLabelsRequest(model=model, version=version)


def to_message(image: ImageLike) -> pb.Image:
    return message_of(to_source(image))


def message_of(source: ImageSource) -> pb.Image:
    if isinstance(source, RawImage):
        return pb.Image(pixels=pb.Pixels(**source._asdict()))
    return pb.Image(encoded=source)


def result_of(reply: pb.Classification) -> Result:
    timing = reply.timing
    return Result(
        [Prediction(p.index, p.label, p.probability) for p in reply.predictions],
        reply.model,
        reply.version,
        reply.precision,
        reply.device,
        reply.batch_size,
        Timing(timing.queue_ms, timing.decode_ms, timing.inference_ms),
        reply.draft,
        reply.embedding[:] or None,
    )


def models_of(reply: pb.ListModelsResponse) -> list[ModelInfo]:
    return [
        ModelInfo(
            m.name,
            m.version,
            m.precision,
            m.device,
            m.classes,
            (m.input_height, m.input_width, m.input_channels),
            m.draft,
            m.head or "softmax",
            m.is_default,
        )
        for m in reply.models
    ]


def error_of(code: int, message: str) -> errors.ConvserveError:
    return _ERRORS.get(code, errors.ConvserveError)(message)


def timed_out(target: str) -> errors.DeadlineExceededError:
    return errors.DeadlineExceededError(
        f"{target} did not answer in time. Increase the timeout, or reduce the server's load."
    )


def call_error(target: str, code: grpc.StatusCode, details: str) -> errors.ConvserveError:
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out(target)
    # A stopping server cancels the calls that it has not begun, and a proxy resets the calls to a
    # server that died. grpc.aio reports a write to a call that has just ended as an internal error.
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED) or (
        code == grpc.StatusCode.INTERNAL and re.search("RST_STREAM|error from Core", details)
    ):
        return errors.UnavailableError(
            f"{target} is unavailable. Check that `convserve serve` is running and ready there, "
            f"and that both sides agree on TLS. ({details})"
        )
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return errors.InvalidImageError(f"The image is too large for {target}. ({details})")
    if code == grpc.StatusCode.UNAUTHENTICATED:
        details = f"{details} The client reads it from {KEY_VARIABLE}, --api-key-file or api_key."
    elif code == grpc.StatusCode.UNIMPLEMENTED:
        details = f"{target} is not a convserve server. Check the address and protocol. ({details})"
    return error_of(code.value[0], details)


def status_error(target: str, status: str, details: str) -> errors.ConvserveError:
    return call_error(target, grpc.StatusCode[status], details)


@contextlib.contextmanager
def own_errors(target: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise call_error(target, error.code(), error.details() or "") from None
