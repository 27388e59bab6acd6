"""A bidirectional gRPC call, which gets one response for each request, in order."""

import asyncio
import contextlib
from typing import Generic

from convserve_server.api.grpc.exchange import Context, Exchange, M, Pending, Start, unpack
from convserve_server.api.security import Security
from convserve_server.errors import NotReadyError, QueueFullError, RequestError
from convserve_server.scheduling.memory import Memory, Upload
from convserve_server.telemetry.call import Call

_READ_ENDS_SECONDS = 5


class Stream(Exchange, Generic[M]):
    """One task reads and admits requests, and another writes their responses.

    An error ends the call after the responses to earlier requests. Shedding ends it at once.
    """

    def __init__(
        self,
        context: Context,
        api: str,
        kind: type[M],
        start: Start[M],
        memory: Memory,
        security: Security,
        depth: int,
    ) -> None:
        """Up to `depth` requests may be waiting for their responses."""
        super().__init__(context)
        self._api, self._kind = api, kind
        self._start: Start[M] = start
        self._memory, self._security = memory, security
        self._room = asyncio.Semaphore(depth)
        self._admitted = asyncio.Queue[tuple[Call, Pending] | None]()
        self._reader = asyncio.create_task(self._read_requests())
        self._reader.add_done_callback(lambda _: self._admitted.put_nowait(None))
        self._writer = asyncio.create_task(self._write_responses())

    async def run(self) -> None:
        try:
            await asyncio.wait([self._writer])
            if self.shedding:
                await self.shedding
            self._writer.result()
            if self._reader.cancelled():
                raise NotReadyError(
                    "The server is shutting down. Send the unanswered requests again."
                )
            self._reader.result()
        except RequestError as error:
            await self.fail(error)
        finally:
            await self._clean_up()

    def drain(self) -> None:
        """It answers what it has admitted, and then ends with UNAVAILABLE."""
        self._reader.cancel()

    def shed(self) -> None:
        super().shed()
        self._writer.cancel()

    async def _read_requests(self) -> None:
        try:
            while await self._room.acquire() and await self._admit_next():
                pass
        except QueueFullError:
            self.shed()

    async def _admit_next(self) -> bool:
        """False at the end of the requests."""
        with Upload(self._memory, self.shed) as upload:
            data = await self.read(upload)
        if data is None:
            return False
        with contextlib.ExitStack() as unless_admitted:
            call = unless_admitted.enter_context(Call(self._api, self.headers))
            call.stream = self
            self._security.check_key(self.headers.get("authorization", ""))  # It may be revoked.
            with Upload(self._memory) as upload:
                starting = self._start(unpack(self._kind, data, upload), call)
                del data
                self._admitted.put_nowait((call, await starting))
            unless_admitted.pop_all()
        return True

    async def _write_responses(self) -> None:
        while entry := await self._admitted.get():
            with entry[0]:
                response = await entry[1].response()
            del entry  # An idle stream must not keep an unloaded model alive.
            await self.context.write(response)
            self._room.release()

    async def _clean_up(self) -> None:
        self._writer.cancel()
        if self.shedding:  # gRPC frees a message only if its read ends by itself.
            await asyncio.wait([self._reader], timeout=_READ_ENDS_SECONDS)
        self._reader.cancel()
        while not self._admitted.empty():
            if entry := self._admitted.get_nowait():
                call, pending = entry
                pending.reply.cancel()
                call.record("CANCELLED")
        await asyncio.gather(self._reader, self._writer, return_exceptions=True)
