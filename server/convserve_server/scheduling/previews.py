"""What a network sees of a picture. That is how people find a wrong crop."""

import asyncio
from concurrent.futures import Future
from typing import NamedTuple

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.errors import ImageError
from convserve_models.imaging import preview
from convserve_models.imaging.budget import large_pictures_only_if
from convserve_models.inference.batcher import Batcher, Lane
from convserve_server.errors import InvalidRequestError
from convserve_server.scheduling.admission import Admission, Holding


class _Order(NamedTuple):
    image: bytes
    recipe: Preprocessing
    reply: asyncio.Future[bytes]
    done: Future[bytes]


class Previews:
    """They count in the queue, and run one at a time in a lane of their own."""

    def __init__(self, batcher: Batcher, admission: Admission) -> None:
        self._batcher, self._admission = batcher, admission
        self._lane = Lane(_render, max_batch=1, max_workers=1)

    def submit(self, image: bytes, recipe: Preprocessing) -> asyncio.Future[bytes]:
        """The future of a PNG file. Cancel it to drop the work."""
        size, loop = len(image), asyncio.get_running_loop()
        ticket, reply, done = (
            self._admission.take(Holding(), 1, size),
            loop.create_future(),
            Future[bytes](),
        )

        def finish(rendered: asyncio.Future[bytes]) -> None:
            self._admission.release(ticket, 1, size)
            self._admission.admit_waiting()
            error = rendered.exception()
            if not reply.cancelled():
                reply.set_exception(error) if error else reply.set_result(rendered.result())

        asyncio.wrap_future(done).add_done_callback(finish)
        self._batcher.submit(self._lane, [_Order(image, recipe, reply, done)])
        return reply


def _render(orders: list[_Order], alone: bool) -> None:
    ((image, recipe, reply, done),) = orders
    try:
        with large_pictures_only_if(lambda: not reply.cancelled()):
            done.set_result(b"" if reply.cancelled() else preview(image, recipe))
    except ImageError as error:
        done.set_exception(InvalidRequestError(str(error)))
    except Exception as error:
        done.set_exception(error)
