"""The bound on requests being received. gRPC tells a message's size only once it holds it all."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

LARGE_BYTES = 2**20  # A request known to be smaller needs no turn.
_LEASE_SECONDS = 3


class Uploads:
    """Until a request has its turn, flow control leaves its bytes with the sender.

    So that slow senders can't stop the rest, a turn lapses after a while, and the newest request
    gets the next one.
    """

    def __init__(self, cores: int, lease: float = _LEASE_SECONDS) -> None:
        self._free, self._lease = max(16, 8 * cores), lease
        self._waiting: dict[asyncio.Future[None], None] = {}

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[asyncio.TimerHandle]:
        """Cancel the yielded timer to keep the turn for as long as the block takes."""
        loop, held = asyncio.get_running_loop(), True

        def give_up() -> None:
            nonlocal held
            if held:
                held = False
                self._pass_on()

        if self._free:
            self._free -= 1
        else:
            await self._wait(loop.create_future())
        lapse = loop.call_later(self._lease, give_up)
        try:
            yield lapse
        finally:
            lapse.cancel()
            give_up()

    async def _wait(self, granted: asyncio.Future[None]) -> None:
        self._waiting[granted] = None
        try:
            await granted
        except asyncio.CancelledError:
            self._waiting.pop(granted, None)
            if not granted.cancelled():
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        while self._waiting:
            granted, _ = self._waiting.popitem()
            if not granted.cancelled():
                return granted.set_result(None)
        self._free += 1
