"""Runs a predictor on worker threads, with the same batching as the server."""

import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from convserve.errors import ConvserveError, DeadlineExceededError, InvalidImageError
from convserve.feed import Fed, Feed, ReadAhead
from convserve.images import ImageLike
from convserve.local.finding import Found
from convserve.results import ModelInfo, Prediction, Result, Timing
from convserve_models.errors import ImageError
from convserve_models.inference.batcher import Batcher, Lane
from convserve_models.inference.cores import usable_cores
from convserve_models.inference.devices import Devices
from convserve_models.inference.draft import DraftedPredictor
from convserve_models.inference.predictor import Answer, Predictor
from convserve_models.inference.session import EMBEDDING
from convserve_proto import MAX_IMAGES_PER_MESSAGE, ImageSource

# For each worker: one batch running, one waiting, and one that finished out of order.
_BATCHES_AHEAD = 3

_Events = queue.SimpleQueue[Fed | None]  # None means that a job has finished.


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
        bundle = found.bundle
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
        self._closing = threading.Lock()
        self._closed = False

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
        """If `images` raises an exception, the results of the images before it come first."""
        jobs = deque[_Job]()
        events = _Events()
        feed = Feed(images, events.put)
        read_ahead = ReadAhead(self._window)
        time_limit = None if timeout is None else max(timeout, 0)
        try:
            while read_ahead.unfinished():
                if jobs and jobs[0].outcome is not None:
                    read_ahead.release_oldest()
                    outcome = self._outcome(jobs.popleft())
                    if isinstance(outcome, ConvserveError) and not return_exceptions:
                        raise outcome
                    yield outcome
                    continue
                read_ahead.ask(feed)
                try:
                    fed = events.get(timeout=time_limit if jobs else None)
                except queue.Empty:
                    raise DeadlineExceededError(
                        "The model did not answer in time. Increase the timeout."
                    ) from None
                if fed:
                    read_ahead.add(fed)
                    if fed.image is not None:
                        jobs.append(self._start(fed.image, top_k, embedding, events))
        finally:
            for job in jobs:
                job.abandoned = True
            feed.close()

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
        cause = f"{type(answer).__name__}: {answer}"
        error = ConvserveError(f"{info.name} failed while classifying the image ({cause}).")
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
