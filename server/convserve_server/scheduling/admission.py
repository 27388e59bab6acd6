"""The bound on the queue, and each sender's share of it.

A sender is a call or a stream. While it holds little, it counts as light work, and past that as
bulk work. Each kind has a room of its own, so neither can shut the other out. A room that is not
full takes a request of any size, so large requests can't be kept waiting by small ones.
"""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from convserve_server.errors import QueueFullError

_LIGHT_IMAGES, _LIGHT_BYTES = 16, 8 * 2**20
_BULK_IMAGES_FACTOR = 4
_BULK_SHARES = 8  # A stream that holds one such share waits before it adds to it.


@dataclass(eq=False, slots=True)
class Holding:
    """What a sender or a room has in the queue."""

    images: int = 0
    bytes: int = 0

    def add(self, images: int, size: int) -> None:
        self.images += images
        self.bytes += size

    def under(self, limit: "Holding") -> bool:
        return self.images < limit.images and self.bytes < limit.bytes


class Ticket(NamedTuple):
    sender: Holding
    room: Holding


class Admission:
    """For use on the event loop alone."""

    def __init__(self, max_images: int, max_bytes: int) -> None:
        self._light, self._bulk = Holding(), Holding()
        self._light_limit = Holding(max_images, max_bytes // 2)
        self._bulk_limit = bulk = Holding(_BULK_IMAGES_FACTOR * max_images, max_bytes // 2)
        self._share = Holding(max(bulk.images // _BULK_SHARES, 1), bulk.bytes // _BULK_SHARES)
        self.admitted = 0  # Images, since the start.
        self._waiting: dict[asyncio.Future[Ticket], tuple[Holding, int, int]] = {}

    @property
    def images(self) -> int:
        return self._light.images + self._bulk.images

    @property
    def bytes(self) -> int:
        return self._light.bytes + self._bulk.bytes

    def check(self) -> None:
        """Raises QueueFullError if not even a small request would be taken."""
        if not self._light.under(self._light_limit):
            raise self._busy()

    def take(self, sender: Holding, images: int, size: int) -> Ticket:
        if ticket := self._try(sender, images, size):
            return ticket
        raise self._busy()

    async def wait_and_take(self, sender: Holding, images: int, size: int) -> Ticket:
        if ticket := self._try(sender, images, size):
            return ticket
        self._waiting[turn := asyncio.Future[Ticket]()] = sender, images, size
        try:
            return await turn
        except asyncio.CancelledError:
            self._waiting.pop(turn, None)
            if not turn.cancelled():
                self.release(turn.result(), images, size)
                self.admit_waiting()
            raise

    def release(self, ticket: Ticket, images: int, size: int) -> None:
        """Follow it with `admit_waiting`."""
        ticket.sender.add(-images, -size)
        ticket.room.add(-images, -size)

    def admit_waiting(self) -> None:
        for turn, request in [*self._waiting.items()]:
            if not turn.cancelled() and (ticket := self._try(*request)):
                del self._waiting[turn]
                turn.set_result(ticket)

    def _try(self, sender: Holding, images: int, size: int) -> Ticket | None:
        if sender.images + images <= _LIGHT_IMAGES and sender.bytes + size <= _LIGHT_BYTES:
            room = self._light
            fits = room.under(self._light_limit)
        else:
            room = self._bulk
            fits = room.under(self._bulk_limit) and sender.under(self._share)
        if not fits:
            return None
        sender.add(images, size)
        room.add(images, size)
        self.admitted += images
        return Ticket(sender, room)

    def _busy(self) -> QueueFullError:
        return QueueFullError(
            f"The server is busy: {self.images} images ({self.bytes / 2**20:.0f} MiB) are "
            "queued. Try again shortly, or send bulk work as a stream."
        )
