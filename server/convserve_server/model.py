"""One loaded version of a model: a batch of images in, ranked classes out."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convserve_models.imaging import ImageSource
from convserve_models.manifest import Manifest
from convserve_models.runtime import Logits
from convserve_server.engine import Engine
from convserve_server.errors import InternalError, InvalidRequestError, RequestError

log = logging.getLogger(__name__)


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
    def __init__(self, name: str, version: int, manifest: Manifest, engine: Engine) -> None:
        self.name, self.version, self.engine = name, version, engine
        self.labels, self.preprocessing = manifest.labels, manifest.preprocessing
        self.failure: str | None = None  # Set once the device can no longer be trusted.

    def classify(self, jobs: Sequence[Job], alone: bool) -> list[Outcome]:
        """One outcome for each job. It never raises, and a bad image fails alone."""
        try:
            return self._classify(jobs, alone)
        except Exception:
            log.exception("Running %s failed.", self.name)
        try:
            self.engine.check()
        except Exception as error:
            self.failure = f"{self.name} no longer works on {self.engine.device}: {error}"
        return [InternalError() for _ in jobs]

    def _classify(self, jobs: Sequence[Job], alone: bool) -> list[Outcome]:
        started = time.perf_counter()
        logits, failures, decoded = self.engine.infer([job.image for job in jobs], alone)
        outcomes: dict[int, Outcome] = {
            number: InvalidRequestError(cause) if cause else InternalError()
            for number, cause in failures.items()
        }
        if logits is not None:
            good = [number for number in range(len(jobs)) if number not in failures]
            ranked = rank(logits, max(job.top_k for job in jobs))
            times = (decoded - started) * 1e3, (time.perf_counter() - decoded) * 1e3
            for number, classes, probabilities in zip(good, *ranked, strict=True):
                _, top_k, admitted_at = jobs[number]
                best = classes[:top_k], probabilities[:top_k]
                queue_ms = (started - admitted_at) * 1e3
                outcomes[number] = Answer(self, *best, len(good), queue_ms, *times)
        return [outcomes[number] for number in range(len(jobs))]


def rank(logits: Logits, top_k: int) -> tuple[list[list[int]], list[list[float]]]:
    """Each row's best classes and their probabilities."""
    classes = np.argsort(-logits, axis=1)[:, :top_k]
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    best = weights[np.arange(len(logits))[:, np.newaxis], classes]
    return classes.tolist(), (best / weights.sum(axis=1, keepdims=True)).tolist()
