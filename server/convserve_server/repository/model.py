"""One loaded version of a model: its predictors, and the outcomes of running them."""

import enum
import logging
import threading
from collections.abc import Sequence
from typing import NamedTuple

from convserve_models.bundle import Bundle
from convserve_models.errors import ImageError, ModelError, PutOffError
from convserve_models.inference.devices import Devices
from convserve_models.inference.draft import DraftedPredictor
from convserve_models.inference.network import Network
from convserve_models.inference.predictor import Answer, Predictor
from convserve_models.inference.session import EMBEDDING, Floats
from convserve_proto import ImageSource
from convserve_server.errors import InternalError, InvalidRequestError, NotReadyError, RequestError
from convserve_server.telemetry.counts import ModelCounts

log = logging.getLogger(__name__)

Input = ImageSource | Floats


class InputKind(enum.IntEnum):
    """They take different graphs, and so can't share a batch."""

    IMAGES = 0
    TENSORS = 1  # Preprocessed by the caller.


class Job(NamedTuple):
    input: Input
    top_k: int
    admitted_at: float  # By time.perf_counter.
    embedding: bool


class Served(NamedTuple):
    model: "Model"
    answer: Answer
    admitted_at: float
    with_embedding: bool

    @property
    def embedding(self) -> list[float]:
        """Only `with_embedding`: a draft's answer has none."""
        values: list[float] = self.answer.output(EMBEDDING).tolist()
        return values

    @property
    def stages_ms(self) -> tuple[float, float, float]:
        return self.answer.batch.stages_ms(self.admitted_at)


Outcome = Served | RequestError


def values_in(outcomes: list[Outcome]) -> int:
    """About how many values the reply will contain."""
    for each in outcomes:
        if isinstance(each, Served):
            embedding = len(each.answer.output(EMBEDDING)) if each.with_embedding else 0
            return len(outcomes) * (len(each.answer.classes) + embedding)
    return 0


def only_answer(outcomes: list[Outcome]) -> Served:
    """For a request of one image, whose error is the request's."""
    if isinstance(outcome := outcomes[0], RequestError):
        raise outcome
    return outcome


class Model:
    def __init__(
        self, name: str, version: int, bundle: Bundle, devices: Devices, watched: bool
    ) -> None:
        self.name, self.version, self.predictor = name, version, devices.open(bundle)
        self.precision, self.device = self.predictor.precision, self.predictor.engine.device
        self.labels, self.preprocessing = bundle.manifest.labels, bundle.manifest.preprocessing
        self.head = bundle.manifest.head
        self.has_draft = isinstance(self.predictor, DraftedPredictor)
        self.failure: str | None = None  # Set once the device can no longer be trusted.
        self._bundle, self._devices = bundle, devices
        # This takes another copy of the weights, so it waits until somebody sends a tensor.
        self._tensor_predictor: Predictor | None = None
        self._opening = threading.Lock()
        # A watched folder's deletion unloads the model. Other folders, such as the cache's, may
        # be deleted while they are served, so their files are held open.
        self._held_for_tensors = (
            None if watched else Network.for_tensors(bundle, self.precision).held()
        )
        self.counts = ModelCounts(name, version, self.labels, self.head, self.has_draft)

    def classify(
        self, kind: InputKind, jobs: Sequence[Job], alone: bool
    ) -> Sequence[Outcome | None]:
        """One outcome for each job, or None for a large image that was deferred.

        It never raises, and a bad image fails alone.
        """
        outcomes: Sequence[Outcome | None]
        try:
            predictor = self._for_tensors() if kind is InputKind.TENSORS else self.predictor
            inputs, top_k, _, wanted = zip(*jobs, strict=True)
            embedding = {number for number, yes in enumerate(wanted) if yes}
            outcomes = [
                Served(self, found, job.admitted_at, job.embedding)
                if isinstance(found, Answer)
                else _refusal(found)
                for found, job in zip(
                    predictor.predict(inputs, top_k, alone, embedding), jobs, strict=True
                )
            ]
        except NotReadyError as error:
            outcomes = [NotReadyError(str(error)) for _ in jobs]
        except Exception:
            log.exception("Running %s failed.", self.name, extra={"model": self.name})
            outcomes = [InternalError() for _ in jobs]
            try:
                Network.for_pixels(self._bundle, self.precision).check(self.predictor)
            except Exception as error:
                self.failure = f"{self.name} no longer works on {self.device}: {error}"
        if failed := [each.status for each in outcomes if isinstance(each, RequestError)]:
            self.counts.failures(failed)
        if served := [each for each in outcomes if isinstance(each, Served)]:
            answers = [each.answer for each in served]
            self.counts.batch(answers, served[0].stages_ms, kind is InputKind.IMAGES)
        return outcomes

    def _for_tensors(self) -> Predictor:
        with self._opening:
            try:
                self._tensor_predictor = self._tensor_predictor or self._open_for_tensors()
            except (ModelError, OSError) as error:
                log.error("%s can't take tensors: %s", self.name, error, extra={"model": self.name})
                raise NotReadyError(
                    f"{self.name} could not be loaded for tensor input. See the server's log."
                ) from None
            return self._tensor_predictor

    def _open_for_tensors(self) -> Predictor:
        if not (network := self._held_for_tensors):
            if Bundle.open(folder := self._bundle.folder).manifest != self._bundle.manifest:
                raise ModelError(f"{folder} has changed since it was loaded.")
            network = Network.for_tensors(self._bundle, self.precision)
        return self._devices.open_for_tensors(network, beside=self.predictor)


def _refusal(error: Exception) -> RequestError | None:
    if isinstance(error, PutOffError):
        return None
    return InvalidRequestError(str(error)) if isinstance(error, ImageError) else InternalError()
