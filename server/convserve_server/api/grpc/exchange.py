"""One gRPC call: receiving its messages within the memory bound, and ending it with an error."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from convserve_server.api.grpc.eager import start_now
from convserve_server.api.grpc.fields import check_field_count
from convserve_server.api.offload import offloaded
from convserve_server.errors import InvalidRequestError, RequestError, drop_frames
from convserve_server.repository.model import Outcome, values_in
from convserve_server.scheduling.memory import LARGE_BYTES, Upload, no_room
from convserve_server.scheduling.service import FutureOutcomes
from convserve_server.telemetry.call import REQUEST_ID, Call, request_id

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)


class Pending(NamedTuple):
    """A request that has been admitted."""

    reply: FutureOutcomes
    respond: Callable[[list[Outcome]], Message]  # It may raise RequestError.

    async def response(self) -> bytes:
        outcomes = await self.reply
        return await offloaded(
            values_in(outcomes), lambda: self.respond(outcomes).SerializeToString()
        )


Start = Callable[[M, Call], Awaitable[Pending]]  # Admits a request.


class Exchange:
    __slots__ = ("context", "headers", "shedding")

    def __init__(self, context: Context) -> None:
        self.context = context
        self.headers: dict[str, Any] = dict(context.invocation_metadata() or ())
        self.shedding: asyncio.Future[NoReturn] | None = None

    async def send_headers(self) -> None:
        """The request's id, if it has one, is echoed in both the headers and the trailers."""
        given = request_id(self.headers)
        echo = ((REQUEST_ID, given),) if given else ()
        self.context.set_trailing_metadata(echo)
        await self.context.send_initial_metadata(echo)

    async def read(self, upload: Upload) -> bytes | None:
        """None at the end of the messages. `upload` must have `shed` as its `on_shed`."""
        try:
            data = await self.context.read()
        except grpc.aio.AbortError:
            data = None
        if self.shedding:
            del data
            raise no_room()
        upload.on_shed = None
        return data if isinstance(data, bytes) else None

    def shed(self) -> None:
        """Ends the call. If only the read were canceled, gRPC would keep receiving its bytes.

        It can't wait for its turn on the event loop. That may be seconds away, behind the copying
        of other large messages, and gRPC's own threads go on receiving meanwhile.
        """
        if not self.shedding:
            self.shedding = start_now(abort(self.context, no_room()))

    async def fail(self, error: RequestError) -> NoReturn:
        await (self.shedding or abort(self.context, error))


async def abort(context: Context, error: RequestError) -> NoReturn:
    drop_frames(error)
    await context.abort(grpc.StatusCode[error.status], str(error))


def unpack(kind: type[M], data: bytes | None, upload: Upload) -> M:
    upload.arrived(len(data or b""))
    return parse(kind, data)


def parse(kind: type[M], data: bytes | None) -> M:
    if data is not None:
        if len(data) >= LARGE_BYTES:
            check_field_count(data)
        with contextlib.suppress(DecodeError):
            return kind.FromString(data)
    raise InvalidRequestError(
        f"The request is not a valid {kind.__name__} message. Check that the client was generated "
        "from this server's .proto file."
    )
