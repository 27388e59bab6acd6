"""One loaded version of a model: a batch of images in, ranked classes out."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from convserve_models.errors import ModelError
from convserve_models.manifest import Manifest
from convserve_models.runtime import Logits
from convserve_server import metrics
from convserve_server.engine import Engine, Input
from convserve_server.errors import (
    InternalError,
    InvalidRequestError,
    NotReadyError,
    RequestError,
    ServeError,
)

log = logging.getLogger(__name__)


class Job(NamedTuple):
    input: Input
    top_k: int
    admitted_at: float  # By time.perf_counter.


class Answer(NamedTuple):
    model: "Model"
    logits: Logits
    classes: list[int]  # Most probable first.
    probabilities: list[float]
    batch_size: int
    queue_ms: float
    decode_ms: float
    inference_ms: float


Outcome = Answer | RequestError


def only_answer(outcomes: list[Outcome]) -> Answer:
    """For a request of one image, whose error is the request's."""
    if isinstance(outcome := outcomes[0], RequestError):
        raise outcome
    return outcome


class Model:
    def __init__(
        self,
        name: str,
        version: int,
        manifest: Manifest,
        engine: Engine,
        open_for_tensors: Callable[[], Engine],
    ) -> None:
        self.name, self.version, self.engine = name, version, engine
        self.labels, self.preprocessing = manifest.labels, manifest.preprocessing
        self.failure: str | None = None  # Set once the device can no longer be trusted.
        # This takes another copy of the weights, so it waits until somebody sends a tensor.
        self._open_for_tensors, self._opening = open_for_tensors, threading.Lock()
        self._tensor_engine: Engine | None = None

    def classify(self, jobs: Sequence[Job], alone: bool) -> list[Outcome]:
        """One outcome for each job. It never raises, and a bad image fails alone.

        The inputs are all images or all tensors.
        """
        outcomes: list[Outcome]
        try:
            outcomes = self._classify(jobs, alone)
        except NotReadyError as error:
            outcomes = [NotReadyError(str(error)) for _ in jobs]
        except Exception:
            log.exception("Running %s failed.", self.name, extra={"model": self.name})
            outcomes = [InternalError() for _ in jobs]
            try:
                self.engine.check()
            except Exception as error:
                self.failure = f"{self.name} no longer works on {self.engine.device}: {error}"
        failed = [outcome.status for outcome in outcomes if not isinstance(outcome, Answer)]
        metrics.series(metrics.IMAGES, self.name, "OK").inc(len(outcomes) - len(failed))
        for status in failed:
            metrics.series(metrics.IMAGES, self.name, status).inc()
        return outcomes

    def _classify(self, jobs: Sequence[Job], alone: bool) -> list[Outcome]:
        engine = self._for_tensors() if isinstance(jobs[0].input, np.ndarray) else self.engine
        started = time.perf_counter()
        logits, failures, decoded = engine.infer([job.input for job in jobs], alone)
        outcomes: dict[int, Outcome] = {
            number: InvalidRequestError(cause) if cause else InternalError()
            for number, cause in failures.items()
        }
        if logits is not None:
            good = [number for number in range(len(jobs)) if number not in failures]
            ranked = rank(logits, max(job.top_k for job in jobs))
            decoding, inference = decoded - started, time.perf_counter() - decoded
            for number, row, classes, probabilities in zip(good, logits, *ranked, strict=True):
                _, top_k, admitted_at = jobs[number]
                best = classes[:top_k], probabilities[:top_k]
                ms = (started - admitted_at) * 1e3, decoding * 1e3, inference * 1e3
                outcomes[number] = Answer(self, row, *best, len(good), *ms)
            queue = started - jobs[0].admitted_at
            for stage, seconds in ("queue", queue), ("decode", decoding), ("inference", inference):
                metrics.series(metrics.STAGE_SECONDS, self.name, stage).observe(seconds)
            metrics.series(metrics.BATCH_SIZE, self.name).observe(len(good))
        return [outcomes[number] for number in range(len(jobs))]

    def _for_tensors(self) -> Engine:
        with self._opening:
            try:
                self._tensor_engine = self._tensor_engine or self._open_for_tensors()
            except (ModelError, ServeError, OSError) as error:
                log.error("%s can't take tensors: %s", self.name, error, extra={"model": self.name})
                raise NotReadyError(
                    f"{self.name} can't be loaded for tensors. The server's log has the cause."
                ) from None
            return self._tensor_engine


def softmax(logits: Logits) -> Logits:
    weights: Logits = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def rank(logits: Logits, top_k: int) -> tuple[list[list[int]], list[list[float]]]:
    """Each row's best classes and their probabilities."""
    classes = np.argsort(-logits, axis=1)[:, :top_k]
    best = softmax(logits)[np.arange(len(logits))[:, np.newaxis], classes]
    return classes.tolist(), best.tolist()
