"""The three kinds of gRPC method: lookups, unary classification, and streams."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message

from convserve_server.api.grpc.exchange import Context, Exchange, M, Start, abort, parse, unpack
from convserve_server.api.grpc.stream import Stream
from convserve_server.api.security import Security
from convserve_server.errors import RequestError
from convserve_server.scheduling.memory import Upload
from convserve_server.scheduling.service import Service
from convserve_server.telemetry.call import REQUEST_ID, Call

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_CALL = "grpc call"


class Handlers:
    def __init__(self, service: Service, security: Security, cores: int) -> None:
        self._service, self._security = service, security
        # Enough one-image requests to keep every core busy, but too few to fill the queue.
        self._stream_depth = max(16, 4 * cores)
        self._loop = asyncio.get_running_loop()
        self._streams: set[Stream[Any]] = set()

    def query(self, kind: type[M], answer: Callable[[M], Message]) -> Handler:
        """A method that only looks something up, and is not counted in the metrics."""

        async def handle(data: bytes, context: Context) -> bytes:
            try:
                return answer(parse(kind, data)).SerializeToString()
            except RequestError as error:
                await abort(context, error)

        return grpc.unary_unary_rpc_method_handler(handle)

    def unary(self, api: str, kind: type[M], start: Start[M]) -> Handler:
        """It is registered as taking a stream, which is the same on the wire.

        gRPC then lets the handler decide whether and when to receive the message.
        """
        service = self._service

        async def handle(requests: object, context: Context) -> bytes:
            self._mark_call()
            exchange = Exchange(context)
            if REQUEST_ID in exchange.headers:
                await exchange.send_headers()
            try:
                with Call(api, exchange.headers, context.time_remaining()) as call:
                    service.refuse_unread(call)
                    with Upload(service.memory, exchange.shed) as upload:
                        pending = await start(
                            unpack(kind, await exchange.read(upload), upload), call
                        )
                    return await pending.response()
            except RequestError as error:
                await exchange.fail(error)

        return grpc.stream_unary_rpc_method_handler(handle)

    def stream(self, api: str, kind: type[M], start: Start[M]) -> Handler:
        memory, security, depth = self._service.memory, self._security, self._stream_depth

        async def handle(requests: object, context: Context) -> None:
            self._mark_call()
            # Otherwise the first write would send them, and if shedding cut that write short, the
            # abort would send them again and fail.
            await Exchange(context).send_headers()
            self._streams.add(stream := Stream(context, api, kind, start, memory, security, depth))
            try:
                await stream.run()
            finally:
                self._streams.discard(stream)

        return grpc.stream_stream_rpc_method_handler(handle)

    def drain_streams(self) -> None:
        for stream in self._streams:
            stream.drain()

    async def until_idle(self) -> None:
        while under_way := [task for task in asyncio.all_tasks() if task.get_name() == _CALL]:
            await asyncio.wait(under_way)

    def _mark_call(self) -> None:
        """gRPC's task ends only once the reply is sent, which is after the handler has returned."""
        if task := asyncio.current_task(self._loop):
            task.set_name(_CALL)
