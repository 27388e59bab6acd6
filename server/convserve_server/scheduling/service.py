"""Classification with no transport in it. Every front end is an adapter over this."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from convserve_models.errors import ModelError
from convserve_models.inference.batcher import Batcher, Lane
from convserve_proto import DEFAULT_TOP_K, MAX_IMAGES_PER_MESSAGE
from convserve_server.errors import InvalidRequestError, NotReadyError, QueueFullError
from convserve_server.repository import Repository
from convserve_server.repository.model import Input, InputKind, Job, Model, Outcome
from convserve_server.scheduling.admission import Admission
from convserve_server.scheduling.audit import Auditor
from convserve_server.settings import Settings
from convserve_server.telemetry import metrics
from convserve_server.telemetry.call import Call

# A call is let in if it should be answered within this share of its time. The rest is for error
# in the estimate: an answer that comes late has taken a core for nothing.
_DEADLINE_SHARE = 0.7

FutureOutcomes = asyncio.Future[list[Outcome]]


class _Gathering:
    """Gathers one request's outcomes, which may come from several batches in any order."""

    def __init__(self, model: Model, images: int) -> None:
        self.model = model
        self.reply: FutureOutcomes = asyncio.get_running_loop().create_future()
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
    request: _Gathering
    position: int


class Service:
    """Lives on the event loop. Only `_run` is called from the batcher's threads."""

    def __init__(self, batcher: Batcher, admission: Admission, settings: Settings) -> None:
        self.ready = False  # Whether it wants traffic. It answers what comes either way.
        self._batcher, self._admission = batcher, admission
        self._stuck_seconds = settings.stuck_seconds
        self._auditor = Auditor(batcher, settings.audit_share)
        self._loop = asyncio.get_running_loop()
        self._repository: Repository | None = None
        self._failure: str | None = None
        # For each model, a lane for each InputKind.
        self._lanes: WeakKeyDictionary[Model, list[Lane[_Entry]]] = WeakKeyDictionary()
        metrics.READY.set_function(lambda: self.ready)
        metrics.QUEUED_IMAGES.set_function(lambda: admission.images)
        metrics.QUEUED_BYTES.set_function(lambda: admission.bytes)

    def open(self, repository: Repository) -> None:
        """Swaps the models. Requests under way finish on those that they found."""
        self._repository = repository
        metrics.MODEL_INFO.clear()
        for model in repository.models:
            engine = model.predictor.engine
            lanes = [
                Lane(partial(self._run, kind), engine.max_batch, engine.max_workers)
                for kind in InputKind
            ]
            self._lanes.setdefault(model, lanes)
            metrics.series(metrics.IMAGES, model.name, "INTERNAL")  # So that the first is a rise.
            for outcome in ("same", "different") if model.has_draft else ():
                metrics.series(metrics.DRAFT_AUDITS, model.name, outcome)
            labels = model.name, model.version, model.precision, model.device
            metrics.MODEL_INFO.labels(*labels).set(1)

    @property
    def repository(self) -> Repository:
        if self._repository is None:
            raise NotReadyError("The server is still loading its models. Try again shortly.")
        return self._repository

    @property
    def failure(self) -> str | None:
        """Why the server can't go on, if it can't."""
        return self._failure or self._batcher.trouble(self._stuck_seconds)

    def find(self, call: Call, name: str, version: int) -> Model:
        model = self.repository.find(name, version)
        call.model = model.name
        return model

    async def submit(
        self,
        call: Call,
        model: Model,
        inputs: Sequence[Input],
        top_k: int,
        kind: InputKind = InputKind.IMAGES,
        embedding: bool = False,
    ) -> FutureOutcomes:
        """Queues images or tensors, and returns the future of their outcomes.

        Cancel that to drop the work. A full queue raises QueueFullError, unless the call is
        patient.
        """
        if embedding:
            _check_embeddings(model, kind)
        lane = self._lanes[model][kind]
        size = sum(map(_size_of, inputs))
        if call.patient:
            await self._admission.wait_and_take(len(inputs), size)
        else:
            self._refuse_if_late(call, lane)
            self._admission.take(len(inputs), size)

        request, now = _Gathering(model, len(inputs)), time.perf_counter()
        jobs = (Job(each, top_k or DEFAULT_TOP_K, now, embedding) for each in inputs)
        entries = [_Entry(job, request, position) for position, job in enumerate(jobs)]
        self._batcher.submit(lane, entries)
        return request.reply

    def refuse_unread(self, call: Call) -> None:
        """Spares receiving a request that would be refused. That takes knowing its model."""
        if self._repository and (model := self._repository.only):
            call.model = model.name
            self._refuse_if_late(call, self._lanes[model][InputKind.IMAGES])
            self._admission.check(1, 0)
            call.model = ""

    def _refuse_if_late(self, call: Call, lane: Lane[_Entry]) -> None:
        if (
            lane.waiting
            and (wait := self._batcher.wait(lane)) > _DEADLINE_SHARE * call.seconds_left
        ):
            raise QueueFullError(
                f"The server is busy: an answer would take about {wait:.2g} s, too near the call's "
                "deadline. Try again shortly, or allow more time."
            )

    def _run(self, kind: InputKind, batch: list[_Entry], alone: bool) -> None:
        model = batch[0].request.model
        wanted = [entry for entry in batch if not entry.request.reply.cancelled()]
        outcomes = model.classify(kind, [entry.job for entry in wanted], alone) if wanted else []
        self._failure = self._failure or model.failure
        self._loop.call_soon_threadsafe(self._finish, batch, wanted, outcomes)
        if model.has_draft:
            self._auditor.consider(zip((e.job.input for e in wanted), outcomes, strict=True))

    def _finish(self, batch: list[_Entry], wanted: list[_Entry], outcomes: list[Outcome]) -> None:
        self._admission.release(len(batch), sum(_size_of(entry.job.input) for entry in batch))
        for entry, outcome in zip(wanted, outcomes, strict=True):
            entry.request.record(entry.position, outcome)


def _check_embeddings(model: Model, kind: InputKind) -> None:
    if kind is InputKind.TENSORS:
        raise InvalidRequestError("Embeddings are given for images, and not for tensors.")
    try:
        model.predictor.check_embeddings(model.name)
    except ModelError as error:
        raise InvalidRequestError(str(error)) from None


def check_count(images: int) -> None:
    """Before they are unpacked: a message has room for millions of empty ones."""
    if images > MAX_IMAGES_PER_MESSAGE:
        raise InvalidRequestError(
            f"The request has {images} images, and the limit is {MAX_IMAGES_PER_MESSAGE}. Split it."
        )


def whole_number(text: str, meaning: str) -> int:
    """For protocols that send numbers as text. Empty text is 0, which asks for the default."""
    if text and not (len(text) < 11 and text.isascii() and text.isdigit()):
        raise InvalidRequestError(f"{meaning} must be a whole number, not {text[:40]!r}.")
    return int(text or 0)


def _size_of(image: Input) -> int:
    return len(image) if isinstance(image, bytes) else memoryview(image.data).nbytes
