"""One loaded version of a model: a batch of images in, ranked classes out."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convserve_models.bundle import Bundle
from convserve_models.errors import ImageError
from convserve_models.imaging import ImageSource, Pixels, prepare
from convserve_models.runtime import MAX_BATCH, Device, Logits
from convserve_server.errors import InternalError, InvalidRequestError, RequestError

log = logging.getLogger(__name__)

# A batch holds a core for about this long at most, which bounds how long other models wait.
_BATCH_SECONDS = 0.1
# A session's thread count is fixed, and each session has its own copy of the weights. Past this
# size the copy costs more than it gains, and the all-cores session takes every batch.
_MAX_COPIED_BYTES = 256 * 2**20


class Job(NamedTuple):
    image: ImageSource
    top_k: int
    admitted_at: float  # By time.perf_counter.


class Answer(NamedTuple):
    model: "Model"
    classes: list[int]  # Most probable first.
    probabilities: list[float]
    batch_size: int
    queue_ms: float
    decode_ms: float
    inference_ms: float


Outcome = Answer | RequestError


class Model:
    """Checked against its known answers, and warm, once constructed. Safe to share by threads."""

    def __init__(
        self, name: str, version: int, bundle: Bundle, precision: str, device: Device, cores: int
    ) -> None:
        self.name, self.version, self.precision, self.device = name, version, precision, device
        self.labels = bundle.manifest.labels
        self.preprocessing = bundle.manifest.preprocessing

        weights = bundle.folder / bundle.manifest.variants[precision].weights
        threads = cores if device == "cpu" else 1
        self._when_alone = self._under_load = bundle.session(precision, device, threads)
        if threads > 1 and weights.stat().st_size <= _MAX_COPIED_BYTES:
            self._under_load = bundle.session(precision, device, threads=1)

        started = time.perf_counter()
        self._under_load.run(np.zeros((1, *self.preprocessing.shape), np.uint8))
        seconds = time.perf_counter() - started
        self.max_batch = max(1, min(MAX_BATCH, int(_BATCH_SECONDS / seconds)))

    def classify(self, jobs: Sequence[Job], alone: bool) -> list[Outcome]:
        """One outcome for each job. It never raises, and a bad image fails alone."""
        started = time.perf_counter()
        prepared = [self._prepare(job.image) for job in jobs]
        batch = [pixels for pixels in prepared if not isinstance(pixels, RequestError)]
        decoded = time.perf_counter()
        ranked = iter(self._infer(batch, max(job.top_k for job in jobs), alone))
        decode_ms, inference_ms = (decoded - started) * 1e3, (time.perf_counter() - decoded) * 1e3

        outcomes: list[Outcome] = []
        for job, pixels in zip(jobs, prepared, strict=True):
            row = pixels if isinstance(pixels, RequestError) else next(ranked)
            if isinstance(row, RequestError):
                outcomes.append(row)
                continue
            classes, probabilities = row[0][: job.top_k], row[1][: job.top_k]
            times = (started - job.admitted_at) * 1e3, decode_ms, inference_ms
            outcomes.append(Answer(self, classes, probabilities, len(batch), *times))
        return outcomes

    def _prepare(self, image: ImageSource) -> Pixels | RequestError:
        try:
            return prepare(image, self.preprocessing)
        except ImageError as error:
            return InvalidRequestError(str(error))
        except Exception:
            log.exception("Preparing an image for %s failed.", self.name)
            return InternalError()

    def _infer(
        self, batch: list[Pixels], top_k: int, alone: bool
    ) -> Sequence[tuple[list[int], list[float]] | RequestError]:
        if not batch:
            return []
        try:
            logits = (self._when_alone if alone else self._under_load).run(np.stack(batch))
            return list(zip(*rank(logits, top_k), strict=True))
        except Exception:
            log.exception("Running %s failed.", self.name)
            return [InternalError() for _ in batch]


def rank(logits: Logits, top_k: int) -> tuple[list[list[int]], list[list[float]]]:
    """Each row's best classes and their probabilities. Ties go to the lower class, as in argmax."""
    classes = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    best = weights[np.arange(len(logits))[:, np.newaxis], classes]
    return classes.tolist(), (best / weights.sum(axis=1, keepdims=True)).tolist()
