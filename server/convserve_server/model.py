"""One loaded version of a model: a batch of images in, ranked classes out."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convserve_models.bundle import Bundle
from convserve_models.imaging import ImageSource
from convserve_models.runtime import MAX_BATCH, Device, Logits
from convserve_server.decoder_pool import DecoderPool
from convserve_server.decoding import decode_batch
from convserve_server.errors import InternalError, InvalidRequestError, RequestError

log = logging.getLogger(__name__)

# A batch holds a core for about this long at most, which bounds how long other models wait.
_BATCH_SECONDS = 0.1
# A session's thread count is fixed, and each session has its own copy of the weights. Past this
# size the copy costs more than it gains, and the all-cores session takes every batch.
_MAX_COPIED_BYTES = 256 * 2**20
# A shorter run is over before other threads would have woken to share it.
_MIN_SHARED_SECONDS = 0.001
# Decoding holds the GIL for part of its time. Past this many images a second, that starts to tell.
_MAX_THREADED_RATE = 700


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
        self,
        name: str,
        version: int,
        bundle: Bundle,
        precision: str,
        device: Device,
        cores: int,
        decoders: DecoderPool,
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
        needs_helpers = cores > 1 and cores / seconds > _MAX_THREADED_RATE
        self._decode_under_load = decoders.decode if needs_helpers else decode_batch
        if seconds < _MIN_SHARED_SECONDS:
            self._when_alone = self._under_load

    def classify(self, jobs: Sequence[Job], alone: bool) -> list[Outcome]:
        """One outcome for each job. It never raises, and a bad image fails alone."""
        try:
            return self._classify(jobs, alone)
        except Exception:
            log.exception("Running %s failed.", self.name)
            return [InternalError() for _ in jobs]

    def _classify(self, jobs: Sequence[Job], alone: bool) -> list[Outcome]:
        started = time.perf_counter()
        lone = alone and len(jobs) == 1
        decode = decode_batch if lone else self._decode_under_load
        pixels, failures = decode([job.image for job in jobs], self.preprocessing)
        outcomes: dict[int, Outcome] = {
            number: InvalidRequestError(cause) if cause else InternalError()
            for number, cause in failures.items()
        }
        if good := [number for number in range(len(jobs)) if number not in failures]:
            decoded = time.perf_counter()
            logits = (self._when_alone if alone else self._under_load).run(pixels)
            ranked = rank(logits, max(job.top_k for job in jobs))
            times = (decoded - started) * 1e3, (time.perf_counter() - decoded) * 1e3
            for number, classes, probabilities in zip(good, *ranked, strict=True):
                _, top_k, admitted_at = jobs[number]
                best, queue_ms = (
                    (classes[:top_k], probabilities[:top_k]),
                    (started - admitted_at) * 1e3,
                )
                outcomes[number] = Answer(self, *best, len(good), queue_ms, *times)
        return [outcomes[number] for number in range(len(jobs))]


def rank(logits: Logits, top_k: int) -> tuple[list[list[int]], list[list[float]]]:
    """Each row's best classes and their probabilities. Ties go to the lower class, as in argmax."""
    classes = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    best = weights[np.arange(len(logits))[:, np.newaxis], classes]
    return classes.tolist(), (best / weights.sum(axis=1, keepdims=True)).tolist()
