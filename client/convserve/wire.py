"""What the two clients share about single calls: the channel, requests, replies and errors."""

import contextlib
import ipaddress
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import grpc

from convserve import errors
from convserve.results import ModelInfo, Prediction, Result, Timing
from convserve_proto import DEFAULT_HOST, DEFAULT_PORT
from convserve_proto.v1 import classifier_pb2 as pb

DEFAULT_TARGET = f"{DEFAULT_HOST}:{DEFAULT_PORT}"
DEFAULT_TIMEOUT = 30.0
READY_TIMEOUT = 60.0

_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT.value[0]: errors.InvalidImageError,
    grpc.StatusCode.NOT_FOUND.value[0]: errors.ModelNotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]: errors.OverloadedError,
    grpc.StatusCode.UNAVAILABLE.value[0]: errors.UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED.value[0]: errors.DeadlineExceededError,
}


def channel_options(target: str) -> list[tuple[str, Any]]:
    if target.startswith(("http://", "https://", "grpc://")) or not target or target.isdigit():
        raise ValueError(f"The target must be HOST:PORT, such as {DEFAULT_TARGET}, not {target!r}.")
    return [
        ("grpc.max_receive_message_length", -1),
        # gRPC's defaults would leave a server unnoticed for up to two minutes after it starts.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),  # A new client inherits no other's back-off.
        # gRPC would send even loopback calls, and so the images, through $http_proxy.
        ("grpc.enable_http_proxy", int(not _is_loopback(target))),
    ]


def _is_loopback(target: str) -> bool:
    with contextlib.suppress(ValueError):
        host = urlsplit(f"//{target.rpartition('/')[2]}").hostname or ""
        if host == "localhost":
            return True
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return False


def query(model: str | None, version: int | None, top_k: int) -> pb.Query:
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}.")
    if version is not None and not 0 < version < 2**32:
        raise ValueError(f"A version is a 32-bit number from 1 up, not {version}.")
    return pb.Query(model=model, version=version, top_k=min(top_k, 2**32 - 1))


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
        )
        for m in reply.models
    ]


def error_of(code: int, message: str) -> errors.ConvserveError:
    return _ERRORS.get(code, errors.ConvserveError)(message)


def timed_out(target: str) -> errors.DeadlineExceededError:
    return errors.DeadlineExceededError(
        f"{target} gave no answer within the timeout. Raise it, or lighten the server's load."
    )


def call_error(target: str, code: grpc.StatusCode, details: str) -> errors.ConvserveError:
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out(target)
    if code == grpc.StatusCode.UNAVAILABLE:
        cure = "Check that `convserve serve` is running and ready there"
        details = f"{target} is unavailable. {cure}. ({details})"
    elif code == grpc.StatusCode.UNIMPLEMENTED:
        details = f"{target} is not a convserve server. Check the address. ({details})"
    return error_of(code.value[0], details)


@contextlib.contextmanager
def own_errors(target: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise call_error(target, error.code(), error.details() or "") from None


class Patience:
    """The attempts of `wait_ready`."""

    PAUSE = 0.05

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    @contextlib.contextmanager
    def attempt(self) -> Iterator[float]:
        """Yields the timeout for one call, and swallows its failure while there is time left."""
        try:
            yield max(self._deadline - time.monotonic(), self.PAUSE)
        except (errors.UnavailableError, errors.DeadlineExceededError) as error:
            if time.monotonic() >= self._deadline:
                raise errors.UnavailableError(
                    f"Not ready after {self._timeout:g} s. {error}"
                ) from None
