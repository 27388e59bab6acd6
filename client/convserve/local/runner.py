"""A predictor and the threads that keep it busy, scheduled as a server's are."""

import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convserve.arguments import READ_AHEAD_BYTES
from convserve.errors import ConvserveError, DeadlineExceededError, InvalidImageError
from convserve.images import ImageLike, to_source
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
from convserve_proto import MAX_IMAGES_PER_MESSAGE, ImageSource, RawImage

# For each worker: one batch running, one waiting, and one finished out of turn.
_BATCHES_AHEAD = 3


@dataclass(slots=True)
class _Job:
    image: ImageSource
    top_k: int
    embedding: bool
    queued_at: float
    finished: queue.SimpleQueue[None]  # Its caller waits on this.
    outcome: Answer | Exception | None = None
    abandoned: bool = False

    @property
    def size(self) -> int:
        return len(self.image.data if isinstance(self.image, RawImage) else self.image)


class Runner:
    def __init__(self, found: Found, precision: str, device: str) -> None:
        bundle = Bundle.open(found.folder)
        self._devices = Devices(device, precision, usable_cores())
        predictor = self.predictor = self._devices.open(bundle)
        engine, self._labels = predictor.engine, bundle.manifest.labels
        self.info = ModelInfo(
            found.name,
            found.version,
            predictor.precision,
            engine.device,
            len(self._labels),
            bundle.manifest.preprocessing.shape,
            isinstance(predictor, DraftedPredictor),
            bundle.manifest.head,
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
        images: Iterator[ImageLike],
        top_k: int,
        embedding: bool,
        timeout: float | None,
        return_exceptions: bool,
    ) -> Iterator[Result | ConvserveError]:
        """`images` is read in the caller's thread. What it raises is raised in its turn."""
        jobs, finished, held = deque[_Job](), queue.SimpleQueue[None](), 0
        end: Exception | None = None
        try:
            while jobs or not end:
                if jobs and jobs[0].outcome is not None:
                    held -= (job := jobs.popleft()).size
                    outcome = self._outcome(job)
                    if isinstance(outcome, ConvserveError) and not return_exceptions:
                        raise outcome
                    yield outcome
                elif not end and len(jobs) < self._window and held < READ_AHEAD_BYTES:
                    try:
                        image = next(images)
                    except Exception as reason:
                        end = reason
                    else:
                        jobs.append(job := self._start(image, top_k, embedding, finished))
                        held += job.size
                else:
                    finished.get(timeout=timeout if timeout is None else max(timeout, 0))
        except queue.Empty:
            raise DeadlineExceededError("No answer came within the timeout. Raise it.") from None
        finally:
            for job in jobs:
                job.abandoned = True
        if not isinstance(end, StopIteration):
            raise end

    def _start(
        self, image: ImageLike, top_k: int, embedding: bool, finished: queue.SimpleQueue[None]
    ) -> _Job:
        try:
            job = _Job(to_source(image), top_k, embedding, time.perf_counter(), finished)
        except InvalidImageError as error:
            return _Job(b"", top_k, embedding, 0, finished, error)
        with self._closing:
            if self._closed:
                raise ConvserveError("The model has been closed. Load it again.")
            self._batcher.submit(self._lane, [job])
        return job

    def _outcome(self, job: _Job) -> Result | ConvserveError:
        answer, info = job.outcome, self.info
        if isinstance(answer, Answer):
            ranked = zip(answer.classes, answer.probabilities, strict=True)
            return Result(
                [Prediction(index, self._labels[index], value) for index, value in ranked],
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
