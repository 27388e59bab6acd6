"""What all gRPC methods share: receiving within the bounds, counting, errors, and streams."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from convserve_server.api.grpc.fields import check_field_count
from convserve_server.api.offload import offloaded
from convserve_server.api.security import Security
from convserve_server.errors import (
    InvalidRequestError,
    NotReadyError,
    QueueFullError,
    RequestError,
    drop_frames,
)
from convserve_server.repository.model import Outcome, values_in
from convserve_server.scheduling.memory import LARGE_BYTES, Upload, no_room
from convserve_server.scheduling.service import FutureOutcomes, Service
from convserve_server.telemetry.call import REQUEST_ID, Call, request_id

Context = grpc.aio.ServicerContext[Any, Any]
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
M = TypeVar("M", bound=Message)

_CALL = "grpc call"
_READ_ENDS_SECONDS = 5


class Pending(NamedTuple):
    """A request that has been admitted."""

    reply: FutureOutcomes
    respond: Callable[[list[Outcome]], Message]  # It may raise RequestError.

    async def response(self) -> bytes:
        outcomes = await self.reply
        return await offloaded(
            values_in(outcomes), lambda: self.respond(outcomes).SerializeToString()
        )


Start = Callable[[M, Call], Awaitable[Pending]]


async def abort(context: Context, error: RequestError) -> NoReturn:
    drop_frames(error)
    await context.abort(grpc.StatusCode[error.status], str(error))


class Handlers:
    """Unary methods are registered as taking a stream, which is the same on the wire.

    gRPC then leaves it to us when to receive the message. A read that is shed is ended by ending
    its call: if it were cancelled instead, gRPC would go on receiving, and never free the bytes.
    """

    def __init__(self, service: Service, security: Security, cores: int) -> None:
        self._service, self._security = service, security
        # How many of a stream's requests may await their response: enough one-image requests to
        # keep every core busy, yet so few that one stream does not fill the queue.
        self._stream_depth = max(16, 4 * cores)
        self._loop = asyncio.get_running_loop()
        self._readers: set[asyncio.Task[None]] = set()

    def query(self, kind: type[M], answer: Callable[[M], Message]) -> Handler:
        """A method that only looks something up, and is not counted."""

        async def handle(data: bytes, context: Context) -> bytes:
            try:
                return answer(_parse(kind, data)).SerializeToString()
            except RequestError as error:
                await abort(context, error)

        return grpc.unary_unary_rpc_method_handler(handle)

    def unary(self, api: str, kind: type[M], start: Start[M]) -> Handler:
        async def handle(requests: object, context: Context) -> bytes:
            self._mark_call()
            headers = await _headers(context)
            aborting: list[asyncio.Task[NoReturn]] = []

            def end_call() -> None:
                aborting.append(asyncio.create_task(abort(context, no_room())))

            try:
                with Call(api, headers, context.time_remaining()) as call:
                    self._service.refuse_unread(call)
                    with self._service.upload(end_call) as upload:
                        pending = await start(_unpack(kind, await _read(context), upload), call)
                    return await pending.response()
            except RequestError as error:
                await (aborting[0] if aborting else abort(context, error))

        return grpc.stream_unary_rpc_method_handler(handle)

    def stream(self, api: str, kind: type[M], start: Start[M]) -> Handler:
        """One response for each request, in order. An error ends the call in its turn.

        Only a stream that is shed ends at once, without the answers that are still to come.
        """

        async def handle(requests: object, context: Context) -> None:
            self._mark_call()
            admitted: asyncio.Queue[tuple[Call, Pending] | None] = asyncio.Queue()
            room = asyncio.Semaphore(self._stream_depth)

            headers = await _headers(context)
            if not request_id(headers):
                # Otherwise the first write would send them, and if that were cut short, the abort
                # would send them again and fail.
                await context.send_initial_metadata(())

            async def admit_next() -> bool:
                """False at the end."""
                with self._service.upload(lambda: shed.reschedule(0)) as upload:
                    data = await _read(context)
                    upload.arrived(0)
                if not isinstance(data, bytes):
                    return False
                with contextlib.ExitStack() as unless_admitted:
                    call = unless_admitted.enter_context(Call(api, headers))
                    call.stream = admitted
                    self._security.check_key(headers.get("authorization", ""))  # It may be revoked.
                    with self._service.upload() as upload:
                        starting = start(_unpack(kind, data, upload), call)
                        del data
                        admitted.put_nowait((call, await starting))
                    unless_admitted.pop_all()
                return True

            async def read_ahead() -> None:
                try:
                    while await room.acquire() and await admit_next():
                        pass
                except QueueFullError:
                    if shed.when() is None:
                        shed.reschedule(0)

            self._readers.add(reader := asyncio.create_task(read_ahead()))
            reader.add_done_callback(lambda _: admitted.put_nowait(None))
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None) as shed:
                        while entry := await admitted.get():
                            with entry[0]:
                                response = await entry[1].response()
                            del entry  # An idle stream must not keep an unloaded model alive.
                            await context.write(response)
                            room.release()
                if shed.when() is not None:
                    raise no_room()
                if reader.cancelled():
                    raise NotReadyError("The server is shutting down. Send the rest again.")
                await reader
            except RequestError as error:
                await abort(context, error)
            finally:
                self._readers.discard(reader)
                if shed.when() is not None:
                    await asyncio.wait([reader], timeout=_READ_ENDS_SECONDS)
                reader.cancel()
                while not admitted.empty():
                    if entry := admitted.get_nowait():
                        entry[1].reply.cancel()
                        entry[0].record("CANCELLED")
                await asyncio.gather(reader, return_exceptions=True)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def until_idle(self) -> None:
        while under_way := [task for task in asyncio.all_tasks() if task.get_name() == _CALL]:
            await asyncio.wait(under_way)

    def _mark_call(self) -> None:
        """gRPC's task ends only once the reply is sent, which is after the handler has returned."""
        if task := asyncio.current_task(self._loop):
            task.set_name(_CALL)

    def end_streams(self) -> None:
        """Each answers what it has admitted, and then ends with UNAVAILABLE."""
        for reader in self._readers:
            reader.cancel()


async def _headers(context: Context) -> dict[str, Any]:
    """A request's id is sent back at once."""
    headers: dict[str, Any] = dict(context.invocation_metadata() or ())
    if given := request_id(headers):
        context.set_trailing_metadata(echo := ((REQUEST_ID, given),))
        await context.send_initial_metadata(echo)
    return headers


async def _read(context: Context) -> object:
    try:
        return await context.read()
    except grpc.aio.AbortError:  # It has been shed.
        return None


def _unpack(kind: type[M], data: object, upload: Upload) -> M:
    upload.on_shed = None  # The read is over.
    upload.arrived(len(data) if isinstance(data, bytes) else 0)
    return _parse(kind, data)


def _parse(kind: type[M], data: object) -> M:
    with contextlib.suppress(DecodeError):
        if isinstance(data, bytes):
            if len(data) >= LARGE_BYTES:
                check_field_count(data)
            return kind.FromString(data)
    raise InvalidRequestError(
        f"The call holds no valid {kind.__name__}. Check the client's .proto."
    )
