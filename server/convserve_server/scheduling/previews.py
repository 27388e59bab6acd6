"""Showing what a network sees of an image, which is how people find a wrong crop."""

import asyncio
from typing import NamedTuple

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.errors import ImageError
from convserve_models.imaging import preview
from convserve_models.imaging.budget import large_pictures_only_if
from convserve_models.inference.batcher import Batcher, Lane
from convserve_server.errors import InvalidRequestError
from convserve_server.scheduling.admission import Admission, Holding, Ticket


class _Order(NamedTuple):
    image: bytes
    recipe: Preprocessing
    ticket: Ticket
    reply: asyncio.Future[bytes]


class Previews:
    """They count in the queue, and run one at a time in a lane of their own."""

    def __init__(self, batcher: Batcher, admission: Admission) -> None:
        self._batcher, self._admission = batcher, admission
        self._lane = Lane(self._render, max_batch=1, max_workers=1)
        self._loop = asyncio.get_running_loop()

    def submit(self, image: bytes, recipe: Preprocessing) -> asyncio.Future[bytes]:
        """The future of a PNG file. Cancel it to drop the work."""
        ticket = self._admission.take(Holding(), 1, len(image))
        order = _Order(image, recipe, ticket, self._loop.create_future())
        self._batcher.submit(self._lane, [order])
        return order.reply

    def _render(self, orders: list[_Order], alone: bool) -> None:
        (order,) = orders
        outcome: bytes | Exception
        try:
            with large_pictures_only_if(lambda: not order.reply.cancelled()):
                outcome = b"" if order.reply.cancelled() else preview(order.image, order.recipe)
        except ImageError as error:
            outcome = InvalidRequestError(str(error))
        except Exception as error:
            outcome = error
        self._loop.call_soon_threadsafe(self._finish, order, outcome)

    def _finish(self, order: _Order, outcome: bytes | Exception) -> None:
        self._admission.release(order.ticket, 1, len(order.image))
        self._admission.admit_waiting()
        if order.reply.cancelled():
            return
        if isinstance(outcome, bytes):
            order.reply.set_result(outcome)
        else:
            order.reply.set_exception(outcome)
