"""What all gRPC methods share: receiving within the bounds, counting, errors, and streams."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar
from weakref import WeakSet

import grpc
from google.protobuf.message import DecodeError, Message

from convserve_server.api.uploads import LARGE_BYTES, Turn, Uploads
from convserve_server.errors import InvalidRequestError, NotReadyError, RequestError
from convserve_server.repository.model import Outcome
from convserve_server.scheduling.service import FutureOutcomes, Service
from convserve_server.telemetry.call import Call

Context = grpc.aio.ServicerContext[Any, Any]
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
M = TypeVar("M", bound=Message)


class Pending(NamedTuple):
    """A request that has been admitted."""

    reply: FutureOutcomes
    respond: Callable[[list[Outcome]], Message]  # It may raise RequestError.

    async def response(self) -> bytes:
        return self.respond(await self.reply).SerializeToString()


Start = Callable[[M, Call], Awaitable[Pending]]


async def abort(context: Context, error: RequestError) -> NoReturn:
    error.__traceback__ = None  # Or its frames would hold the request until the next collection.
    await context.abort(grpc.StatusCode[error.status], str(error))


class Handlers:
    """Unary methods are registered as taking a stream, which is the same on the wire.

    gRPC then leaves it to us when to receive the message.
    """

    def __init__(self, service: Service, cores: int) -> None:
        self._service = service
        # Apart, because streams wait for the queue, and must not make calls wait too.
        self._uploads, self._stream_uploads = Uploads(cores), Uploads(cores)
        # How many of a stream's requests may await their response: enough one-image requests to
        # keep every core busy, yet so few that one stream does not fill the queue.
        self._stream_depth = max(16, 4 * cores)
        self._readers: set[asyncio.Task[None]] = set()
        self._calls: WeakSet[Any] = WeakSet()  # gRPC's tasks, which end once the reply is sent.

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
            self._calls.add(asyncio.current_task())
            try:
                with Call(api, context.time_remaining()) as call:
                    self._service.refuse_unread(call)
                    with await self._uploads.turn():
                        pending = await start(_parse(kind, await context.read()), call)
                    return await pending.response()
            except RequestError as error:
                await abort(context, error)

        return grpc.stream_unary_rpc_method_handler(handle)

    def stream(self, api: str, kind: type[M], start: Start[M]) -> Handler:
        """One response for each request, in order. An error ends the call in its turn."""

        async def handle(requests: object, context: Context) -> None:
            self._calls.add(asyncio.current_task())
            admitted: asyncio.Queue[tuple[Call, Pending] | None] = asyncio.Queue()
            room = asyncio.Semaphore(self._stream_depth)

            async def admit_next(turn: Turn | None) -> int | None:
                """The size of the request, or None at the end."""
                if not isinstance(data := await context.read(), bytes):
                    return None
                if turn:
                    turn.keep()  # Its bytes are here, and count nowhere else until admitted.
                with contextlib.ExitStack() as unless_admitted:
                    call = unless_admitted.enter_context(Call(api, patient=True))
                    admitted.put_nowait((call, await start(_parse(kind, data), call)))
                    unless_admitted.pop_all()
                return len(data)

            async def read_ahead() -> None:
                size: int | None = LARGE_BYTES
                while size is not None:
                    await room.acquire()
                    if size < LARGE_BYTES:
                        size = await admit_next(None)
                    else:
                        with await self._stream_uploads.turn() as turn:
                            size = await admit_next(turn)

            self._readers.add(reader := asyncio.create_task(read_ahead()))
            reader.add_done_callback(lambda _: admitted.put_nowait(None))
            try:
                while entry := await admitted.get():
                    with entry[0]:
                        response = await entry[1].response()
                    del entry  # An idle stream must not keep an unloaded model alive.
                    await context.write(response)
                    room.release()
                if reader.cancelled():
                    raise NotReadyError("The server is shutting down. Send the rest again.")
                await reader
            except RequestError as error:
                await abort(context, error)
            finally:
                self._readers.discard(reader)
                reader.cancel()
                while not admitted.empty():
                    if entry := admitted.get_nowait():
                        entry[1].reply.cancel()
                        entry[0].record("CANCELLED")
                await asyncio.gather(reader, return_exceptions=True)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def until_idle(self) -> None:
        while under_way := [task for task in self._calls if not task.done()]:
            await asyncio.wait(under_way)

    def end_streams(self) -> None:
        """Each answers what it has admitted, and then ends with UNAVAILABLE."""
        for reader in self._readers:
            reader.cancel()


def _parse(kind: type[M], data: object) -> M:
    with contextlib.suppress(DecodeError):
        if isinstance(data, bytes):
            return kind.FromString(data)
    raise InvalidRequestError(
        f"The call holds no valid {kind.__name__}. Check the client's .proto."
    )
