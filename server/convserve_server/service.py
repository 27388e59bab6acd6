"""Classification with no transport in it. Every front end is an adapter over this."""

import asyncio
import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

from convserve_models.imaging import ImageSource, RawImage
from convserve_proto import DEFAULT_TOP_K, MAX_IMAGES_PER_MESSAGE
from convserve_server.admission import Admission
from convserve_server.batcher import Batcher, Lane
from convserve_server.errors import InvalidRequestError, NotReadyError
from convserve_server.model import Job, Model, Outcome
from convserve_server.repository import Repository


class _Request:
    """Gathers one request's outcomes, which may come from several batches in any order."""

    def __init__(self, images: int) -> None:
        self.reply: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        self._outcomes: dict[int, Outcome] = {}
        self._images = images
        self._reply_if_complete()

    def record(self, position: int, outcome: Outcome) -> None:
        self._outcomes[position] = outcome
        self._reply_if_complete()

    def _reply_if_complete(self) -> None:
        if len(self._outcomes) == self._images and not self.reply.cancelled():
            self.reply.set_result([self._outcomes[n] for n in range(self._images)])


class _Entry(NamedTuple):
    job: Job
    request: _Request
    position: int


class Service:
    """Lives on the event loop. Only `_run` is called from the batcher's threads."""

    def __init__(self, batcher: Batcher, admission: Admission) -> None:
        self._batcher, self._admission = batcher, admission
        self._loop = asyncio.get_running_loop()
        self._repository: Repository | None = None
        self._failures: asyncio.Queue[str] = asyncio.Queue()
        self._lanes: dict[Model, Lane[_Entry]] = {}

    def open(self, repository: Repository) -> None:
        self._repository = repository
        for model in repository.models:
            run = functools.partial(self._run, model)
            lane = Lane(run, model.engine.max_batch, model.engine.max_workers)
            self._lanes[model] = self._batcher.add(lane)

    @property
    def repository(self) -> Repository:
        if self._repository is None:
            raise NotReadyError("The server is still loading its models. Try again shortly.")
        return self._repository

    async def failure(self) -> str:
        """Waits until a model's device has broken down, and says how."""
        return await self._failures.get()

    async def submit(
        self, name: str, version: int, top_k: int, images: Sequence[ImageSource], wait: bool = False
    ) -> asyncio.Future[list[Outcome]]:
        """Queues images, and returns the future of their outcomes. Cancel it to drop the work.

        A full queue raises QueueFullError or, with `wait`, holds the caller until there is room.
        """
        model = self.repository.find(name, version)
        if len(images) > MAX_IMAGES_PER_MESSAGE:
            raise InvalidRequestError(
                f"The request has {len(images)} images, and the limit is "
                f"{MAX_IMAGES_PER_MESSAGE}. Split it."
            )
        size = sum(map(_size_of, images))
        if wait:
            await self._admission.wait_and_take(len(images), size)
        else:
            self._admission.take(len(images), size)

        request, now = _Request(len(images)), time.perf_counter()
        jobs = (Job(image, top_k or DEFAULT_TOP_K, now) for image in images)
        entries = [_Entry(job, request, position) for position, job in enumerate(jobs)]
        self._batcher.submit(self._lanes[model], entries)
        return request.reply

    def _run(self, model: Model, batch: list[_Entry], alone: bool) -> None:
        wanted = [entry for entry in batch if not entry.request.reply.cancelled()]
        outcomes = model.classify([entry.job for entry in wanted], alone) if wanted else []
        self._loop.call_soon_threadsafe(self._finish, batch, wanted, outcomes)
        if model.failure:
            self._loop.call_soon_threadsafe(self._failures.put_nowait, model.failure)

    def _finish(self, batch: list[_Entry], wanted: list[_Entry], outcomes: list[Outcome]) -> None:
        self._admission.release(len(batch), sum(_size_of(entry.job.image) for entry in batch))
        for entry, outcome in zip(wanted, outcomes, strict=True):
            entry.request.record(entry.position, outcome)


def _size_of(image: ImageSource) -> int:
    return len(image.data if isinstance(image, RawImage) else image)
