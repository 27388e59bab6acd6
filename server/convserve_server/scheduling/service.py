"""Classification with no transport in it. Every front end is an adapter over this."""

import asyncio
import itertools
import time
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from convserve_models.errors import ModelError
from convserve_models.imaging.budget import large_pictures_only_if
from convserve_models.inference.batcher import Batcher, Lane
from convserve_proto import DEFAULT_TOP_K, MAX_IMAGES_PER_MESSAGE
from convserve_server.errors import InvalidRequestError, NotReadyError, QueueFullError
from convserve_server.repository import Repository
from convserve_server.repository.model import Input, InputKind, Job, Model, Outcome, Served
from convserve_server.scheduling.admission import Admission, Holding, Ticket
from convserve_server.scheduling.audit import Auditor
from convserve_server.scheduling.memory import Memory
from convserve_server.scheduling.pacing import Pacer
from convserve_server.scheduling.previews import Previews
from convserve_server.settings import Settings
from convserve_server.telemetry import gauges
from convserve_server.telemetry.call import Call
from convserve_server.telemetry.series import NO_MODEL, STAGES, forget_old_versions
from convserve_server.telemetry.traces import Step

# A call is admitted if it should be answered within this share of its timeout. The rest allows for
# error in the estimate, because a late answer has used a core for nothing.
_DEADLINE_SHARE = 0.7
_MAX_PREDICTIONS = 4_000_000

FutureOutcomes = asyncio.Future[list[Outcome]]


class _Gathering:
    """Gathers one request's outcomes, which may come from several batches in any order."""

    __slots__ = ("_missing", "_outcomes", "model", "reply", "ticket")

    def __init__(self, model: Model, images: int, ticket: Ticket, reply: FutureOutcomes) -> None:
        self.model, self.ticket, self.reply = model, ticket, reply
        self._outcomes: list[Any] = [None] * images
        self._missing = images
        if not images:
            reply.set_result([])

    def record(self, position: int, outcome: Outcome) -> None:
        self._outcomes[position] = outcome
        self._missing -= 1
        if not self._missing and not self.reply.cancelled():
            self.reply.set_result(self._outcomes)


class _Entry(NamedTuple):
    job: Job
    request: _Gathering
    position: int


class _Lanes(NamedTuple):
    """One version's lanes. The first two are indexed by InputKind."""

    images: Lane[_Entry]
    tensors: Lane[_Entry]
    large: Lane[_Entry]  # Images that are slow to decode run one at a time, apart from the rest.


class Service:
    """Lives on the event loop. Only `_run` is called from the batcher's threads."""

    def __init__(self, batcher: Batcher, settings: Settings) -> None:
        self.ready = False  # Whether it wants traffic. It answers what comes either way.
        self._batcher = batcher
        self.memory = Memory(settings.max_memory, lambda: self.admission.bytes)
        self.admission: Admission = Admission(settings.max_queue, self.memory.max_queued_bytes)
        self.previews = Previews(batcher, self.admission)
        self._stuck_seconds = settings.stuck_seconds
        self._auditor = Auditor(batcher, settings.audit_share)
        self._pacer = Pacer()
        self._loop = asyncio.get_running_loop()
        self._repository: Repository | None = None
        self._failure: str | None = None
        self._lanes: WeakKeyDictionary[Model, _Lanes] = WeakKeyDictionary()
        self._streams: WeakKeyDictionary[Hashable, Holding] = WeakKeyDictionary()
        gauges.READY.set_function(lambda: self.ready)
        gauges.QUEUED_IMAGES.set_function(lambda: self.admission.images)
        gauges.QUEUED_BYTES.set_function(lambda: self.admission.bytes)

    def open(self, repository: Repository) -> None:
        """Swaps the models. Requests under way finish on those that they found."""
        self._repository = repository
        self.memory.rebase()
        gauges.MODEL_INFO.clear()
        gauges.DEFAULT_VERSION.clear()
        for model in repository.models:
            if model not in self._lanes:
                self._lanes[model] = self._new_lanes(model)
            labels = model.name, model.version, model.precision, model.device
            gauges.MODEL_INFO.labels(*labels).set(1)
        for name, model in repository.defaults.items():
            gauges.DEFAULT_VERSION.labels(name).set(model.version)
        forget_old_versions({model.counts.series for model in repository.models})

    def _new_lanes(self, model: Model) -> _Lanes:
        batch, workers = model.predictor.engine.max_batch, model.predictor.engine.max_workers
        return _Lanes(
            Lane(partial(self._run, InputKind.IMAGES, False), batch, workers),
            Lane(partial(self._run, InputKind.TENSORS, False), batch, workers),
            # A GPU has only so many batches under way, and one is left for the other lanes.
            Lane(partial(self._run, InputKind.IMAGES, True), 1, workers - (model.device == "cuda")),
        )

    @property
    def repository(self) -> Repository:
        if self._repository is None:
            raise NotReadyError("The server is still loading its models. Try again shortly.")
        return self._repository

    @property
    def failure(self) -> str | None:
        """Why the server can't continue, or None if it can."""
        return self._failure or self._batcher.trouble(self._stuck_seconds)

    def find(self, call: Call, name: str, version: int) -> Model:
        model = self.repository.find(name, version)
        call.series = model.counts.series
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

        Cancel that to drop the work. A full queue raises QueueFullError, unless the call is part
        of a stream, which waits.
        """
        top_k = min(top_k or DEFAULT_TOP_K, len(model.labels))
        _check_request(model, kind, len(inputs) * top_k, embedding)
        lane, size = self._lanes[model][kind], sum(map(_size_of, inputs))
        if call.stream:
            sender = self._streams.setdefault(call.stream, Holding())
            ticket = await self.admission.wait_and_take(sender, len(inputs), size)
        else:
            self._refuse_if_late(call, lane, len(inputs))
            ticket = self.admission.take(Holding(), len(inputs), size)

        request = _Gathering(model, len(inputs), ticket, self._loop.create_future())
        now = time.perf_counter()
        entries = [
            _Entry(Job(each, top_k, now, embedding), request, n) for n, each in enumerate(inputs)
        ]
        self._batcher.submit(lane, entries, ticket.sender)
        call.stages = partial(_stages, request.reply)
        return request.reply

    def refuse_unread(self, call: Call) -> None:
        """Avoids receiving a request that would be refused. It works if there is only one model."""
        if self._repository and (model := self._repository.only):
            call.series = model.counts.series
            lane = self._lanes[model].images
            try:
                self._refuse_if_late(call, lane, 1)
                self.admission.check()
            except QueueFullError:
                self._pacer.refused(self._batcher.wait(lane))
                raise
            call.series = NO_MODEL

    def _refuse_if_late(self, call: Call, lane: Lane[_Entry], images: int) -> None:
        if (
            lane.waiting
            and (wait := self._batcher.wait(lane, images)) > _DEADLINE_SHARE * call.seconds_left
        ):
            raise QueueFullError(
                f"The server is busy: an answer would take about {wait:.2g} s, which is too close "
                "to the call's deadline. Try again shortly, or use a longer timeout."
            )

    def _run(self, kind: InputKind, large: bool, batch: list[_Entry], alone: bool) -> None:
        model = batch[0].request.model
        wanted = [entry for entry in batch if not entry.request.reply.cancelled()]
        with large_pictures_only_if(lambda: large and not batch[0].request.reply.cancelled()):
            outcomes = model.classify(kind, [e.job for e in wanted], alone) if wanted else []
        self._failure = self._failure or model.failure
        answered = []
        for entry, outcome in zip(wanted, outcomes, strict=True):
            if outcome is not None:
                answered.append((entry, outcome))
            elif not large:
                batch = [other for other in batch if other is not entry]
                self._batcher.submit(self._lanes[model].large, [entry], entry.request.ticket.sender)
        self._loop.call_soon_threadsafe(self._finish, batch, answered)
        if model.has_draft:
            self._auditor.consider((entry.job.input, outcome) for entry, outcome in answered)

    def _finish(self, batch: list[_Entry], answered: list[tuple[_Entry, Outcome]]) -> None:
        for entry in batch:
            self.admission.release(entry.request.ticket, 1, _size_of(entry.job.input))
        self.admission.admit_waiting()
        for entry, outcome in answered:
            entry.request.record(entry.position, outcome)


def _stages(reply: FutureOutcomes) -> list[Step]:
    """The stages of the request's image that was answered last."""
    outcomes = reply.result() if reply.done() and not reply.cancelled() else []
    if not (served := [each for each in outcomes if isinstance(each, Served)]):
        return []
    last = max(served, key=lambda each: sum(each.stages_ms))
    moments = itertools.accumulate((ms / 1e3 for ms in last.stages_ms), initial=last.admitted_at)
    return [
        Step(name, *span) for name, span in zip(STAGES, itertools.pairwise(moments), strict=True)
    ]


def _check_request(model: Model, kind: InputKind, predictions: int, embedding: bool) -> None:
    if predictions > _MAX_PREDICTIONS:
        raise InvalidRequestError(
            f"The reply would contain {predictions:,} predictions, and the limit is "
            f"{_MAX_PREDICTIONS:,}. Lower top_k, or send fewer images in a request."
        )
    if not embedding:
        return
    if kind is InputKind.TENSORS:
        raise InvalidRequestError("Embeddings are not available for tensors. Send images instead.")
    try:
        model.predictor.check_embeddings(model.name)
    except ModelError as error:
        raise InvalidRequestError(str(error)) from None


def check_count(images: int) -> None:
    """Call it before unpacking, because a message has room for millions of empty images."""
    if images > MAX_IMAGES_PER_MESSAGE:
        raise InvalidRequestError(
            f"The request has {images} images, and the limit is {MAX_IMAGES_PER_MESSAGE}. "
            "Split it into smaller requests."
        )


def whole_number(text: str, meaning: str) -> int:
    """For protocols that send numbers as text. Empty text is 0, which asks for the default."""
    if text and not (len(text) < 11 and text.isascii() and text.isdigit()):
        raise InvalidRequestError(f"{meaning} must be a whole number, not {text[:40]!r}.")
    return int(text or 0)


def _size_of(image: Input) -> int:
    return len(image) if isinstance(image, bytes) else memoryview(image.data).nbytes
