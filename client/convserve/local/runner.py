"""A predictor and the threads that keep it busy, scheduled as a server's are."""

import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from convserve.arguments import READ_AHEAD_BYTES
from convserve.errors import ConvserveError, DeadlineExceededError, InvalidImageError
from convserve.feed import Fed, Feed
from convserve.images import ImageLike, size_of
from convserve.local.finding import Found
from convserve.results import ModelInfo, Prediction, Result, Timing
from convserve_models.bundle import Bundle
from convserve_models.errors import ImageError
from convserve_models.inference.batcher import Batcher, Lane
from convserve_models.inference.cores import usable_cores
from convserve_models.inference.devices import Devices
from convserve_models.inference.draft import DraftedPredictor
from convserve_models.inference.predictor import Answer, Predictor
from convserve_models.inference.session import EMBEDDING
from convserve_proto import MAX_IMAGES_PER_MESSAGE, ImageSource

# For each worker: one batch running, one waiting, and one finished out of turn.
_BATCHES_AHEAD = 3

_Events = queue.SimpleQueue[Fed | None]  # None says that a job has finished.


@dataclass(slots=True)
class _Job:
    image: ImageSource
    top_k: int
    embedding: bool
    queued_at: float
    finished: _Events  # Its caller waits on this.
    outcome: Answer | Exception | None = None
    abandoned: bool = False


class Runner:
    def __init__(self, found: Found, precision: str, device: str) -> None:
        bundle = Bundle.open(found.folder)
        self._devices = Devices(device, precision, usable_cores())
        predictor = self.predictor = self._devices.open(bundle)
        engine, self.labels = predictor.engine, bundle.manifest.labels
        self.info = ModelInfo(
            found.name,
            found.version,
            predictor.precision,
            engine.device,
            len(self.labels),
            bundle.manifest.preprocessing.shape,
            isinstance(predictor, DraftedPredictor),
            bundle.manifest.head,
            is_default=True,
        )
        self._batcher = Batcher(self._devices.cores)
        self._lane = Lane(functools.partial(_run, predictor), engine.max_batch, engine.max_workers)
        ahead = _BATCHES_AHEAD * engine.max_workers * engine.max_batch
        self._window = min(ahead, MAX_IMAGES_PER_MESSAGE)
        self._closing, self._closed = threading.Lock(), False

    def close(self) -> None:
        with self._closing:
            self._closed = True
        self._batcher.close()
        self._devices.close()

    def classify(
        self,
        images: Iterable[ImageLike],
        top_k: int,
        embedding: bool,
        timeout: float | None,
        return_exceptions: bool,
    ) -> Iterator[Result | ConvserveError]:
        """What `images` raises is raised in its turn."""
        jobs, events, held = deque[_Job](), _Events(), 0
        feed, feeding = Feed(images, events.put), False
        end: Fed | None = None
        try:
            while jobs or not end:
                if jobs and jobs[0].outcome is not None:
                    held -= size_of((job := jobs.popleft()).image)
                    outcome = self._outcome(job)
                    if isinstance(outcome, ConvserveError) and not return_exceptions:
                        raise outcome
                    yield outcome
                    continue
                room = self._window - len(jobs), READ_AHEAD_BYTES - held
                if not (end or feeding) and min(room) > 0:
                    feeding = True
                    feed.ask(*room)
                if fed := events.get(
                    timeout=max(timeout, 0) if jobs and timeout is not None else None
                ):
                    feeding = not fed.pauses
                    if fed.image is None:
                        end = fed
                    else:
                        jobs.append(job := self._start(fed.image, top_k, embedding, events))
                        held += size_of(job.image)
        except queue.Empty:
            raise DeadlineExceededError("No answer came within the timeout. Raise it.") from None
        finally:
            for job in jobs:
                job.abandoned = True
            feed.close()
        if end.error:
            raise end.error

    def _start(
        self, image: ImageSource | InvalidImageError, top_k: int, embedding: bool, events: _Events
    ) -> _Job:
        if isinstance(image, InvalidImageError):
            return _Job(b"", top_k, embedding, 0, events, image)
        job = _Job(image, top_k, embedding, time.perf_counter(), events)
        with self._closing:
            if self._closed:
                raise ConvserveError("The model has been closed. Load it again.")
            self._batcher.submit(self._lane, [job], sender=events)
        return job

    def _outcome(self, job: _Job) -> Result | ConvserveError:
        answer, info = job.outcome, self.info
        if isinstance(answer, Answer):
            ranked = zip(answer.classes, answer.probabilities, strict=True)
            return Result(
                [Prediction(index, self.labels[index], value) for index, value in ranked],
                info.name,
                info.version,
                info.precision,
                info.device,
                answer.batch.size,
                Timing(*answer.batch.stages_ms(job.queued_at)),
                answer.draft,
                answer.output(EMBEDDING).tolist() if job.embedding else None,
            )
        if isinstance(answer, ImageError | InvalidImageError):
            return InvalidImageError(str(answer))
        error = ConvserveError(f"{info.name} failed while classifying the image: {answer!r}")
        error.__cause__ = answer
        return error


def _run(predictor: Predictor, batch: list[_Job], alone: bool) -> None:
    if not (jobs := [job for job in batch if not job.abandoned]):
        return
    outcomes: Sequence[Answer | Exception]
    try:
        embedding = {number for number, job in enumerate(jobs) if job.embedding}
        outcomes = predictor.predict(
            [j.image for j in jobs], [j.top_k for j in jobs], alone, embedding
        )
    except Exception as error:
        outcomes = [error] * len(jobs)
    for job, outcome in zip(jobs, outcomes, strict=True):
        job.outcome = outcome
    for finished in {job.finished for job in jobs}:
        finished.put(None)
