"""The bound on the queue: how many images, and how many bytes, the server holds at once."""

import asyncio
from collections import deque

from convserve_server.errors import QueueFullError

MAX_QUEUED_BYTES = 512 * 2**20


class Admission:
    """For use on the event loop alone. An empty queue takes a request of any size."""

    def __init__(self, max_images: int, max_bytes: int = MAX_QUEUED_BYTES) -> None:
        self._max_images, self._max_bytes = max_images, max_bytes
        self.images = self.bytes = 0
        self.admitted = 0  # Images, since the start.
        self._waiting: deque[tuple[int, int, asyncio.Future[None]]] = deque()

    def check(self, images: int, size: int) -> None:
        if not self._fits(images, size):
            raise QueueFullError(
                f"The server is busy: {self.images} images ({self.bytes / 2**20:.0f} MiB) are "
                "queued. Try again shortly, or send bulk work as a stream."
            )

    def take(self, images: int, size: int) -> None:
        self.check(images, size)
        self.admitted += images
        self.images += images
        self.bytes += size

    async def wait_and_take(self, images: int, size: int) -> None:
        """Waiters go in turn, so that small requests can't keep a large one out for ever."""
        if not self._waiting and self._fits(images, size):
            return self.take(images, size)
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((images, size, turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release(images, size)
            self._admit_waiting()
            raise

    def release(self, images: int, size: int) -> None:
        self.images -= images
        self.bytes -= size
        self._admit_waiting()

    def _fits(self, images: int, size: int) -> bool:
        return not self.images or (
            self.images + images <= self._max_images and self.bytes + size <= self._max_bytes
        )

    def _admit_waiting(self) -> None:
        while self._waiting:
            images, size, turn = self._waiting[0]
            if not turn.cancelled():
                if not self._fits(images, size):
                    return
                self.take(images, size)
                turn.set_result(None)
            self._waiting.popleft()
