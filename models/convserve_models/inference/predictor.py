"""Images in, ranked classes out. Serving, `convserve.load` and export's checks all run this."""

import time
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convserve_models.errors import DecoderError, ImageError, ModelError, PutOffError
from convserve_models.imaging.batch import PUT_OFF, Failures
from convserve_models.inference.engine import Array, Decoder, Engine
from convserve_models.inference.heads import Head
from convserve_models.inference.session import EMBEDDING, Floats, Outputs

PROBABILITIES = "probabilities"


class Batch(NamedTuple):
    """What the answers of one run share."""

    outputs: Outputs  # The network's, and the head's PROBABILITIES.
    size: int
    started: float  # By time.perf_counter.
    decode_seconds: float
    inference_seconds: float

    def stages_ms(self, queued_at: float) -> tuple[float, float, float]:
        """Queueing, decoding and inference, for an image that has waited since then."""
        queue = self.started - queued_at
        return queue * 1e3, self.decode_seconds * 1e3, self.inference_seconds * 1e3


class Answer(NamedTuple):
    classes: list[int]  # Most probable first.
    probabilities: list[float]
    batch: Batch
    row: int
    draft: bool  # Whether the draft network answered.

    def output(self, name: str) -> Floats:
        values: Floats = self.batch.outputs[name][self.row]
        return values

    @property
    def outputs(self) -> Outputs:
        """As a batch of one."""
        return {name: rows[self.row : self.row + 1] for name, rows in self.batch.outputs.items()}


Outcome = Answer | ImageError | DecoderError | PutOffError


@dataclass(frozen=True)
class Predictor:
    """It works in the calling thread, and threads may share it."""

    precision: str
    decoder: Decoder
    engine: Engine
    head: Head

    def check_embeddings(self, name: str) -> None:
        if EMBEDDING not in self.engine.outputs:
            raise ModelError(
                f"{name} has no embeddings. They need a network that ends in a dense layer. If "
                "the bundle was exported by convserve 0.2.0 or older, export it again."
            )

    def predict(
        self,
        inputs: Sequence[Any],
        top_k: Sequence[int],
        alone: bool = False,
        embedding: Container[int] = (),
    ) -> list[Outcome]:
        """One outcome for each input, with that input's `top_k` classes. A bad image fails alone.

        It takes up to `engine.max_batch` inputs, of the kind that its decoder takes. `embedding`
        has the positions of the inputs whose EMBEDDING output will be read.
        """
        started = time.perf_counter()
        with self.decoder.decode(inputs, alone) as (decoded, failures):
            decode_seconds = time.perf_counter() - started
            outputs = self.engine.run(decoded, alone) if len(failures) < len(inputs) else {}
        return self._outcomes(outputs, failures, top_k, started, decode_seconds)

    def _outcomes(
        self,
        outputs: Outputs,
        failures: Failures,
        top_k: Sequence[int],
        started: float,
        decode_seconds: float,
        drafted: Container[int] = (),
    ) -> list[Outcome]:
        """`outputs` has a row for each input that did not fail. A draft gave the rows `drafted`."""
        outcomes: dict[int, Outcome] = {number: _error(cause) for number, cause in failures.items()}
        if good := [number for number in range(len(top_k)) if number not in failures]:
            outputs[PROBABILITIES] = self.head.probabilities(outputs)
            ranked = self.head.ranked(outputs, max(top_k))
            best = outputs[PROBABILITIES][np.arange(len(good))[:, np.newaxis], ranked]
            inference_seconds = time.perf_counter() - started - decode_seconds
            batch = Batch(outputs, len(good), started, decode_seconds, inference_seconds)
            rows = zip(good, ranked.tolist(), best.tolist(), strict=True)
            for row, (number, classes, probabilities) in enumerate(rows):
                count = top_k[number]
                outcomes[number] = Answer(
                    classes[:count], probabilities[:count], batch, row, row in drafted
                )
        return [outcomes[number] for number in range(len(top_k))]

    def run(self, array: Array, alone: bool = False) -> Outputs:
        """For a batch that is decoded already."""
        with self.decoder.place(array) as batch:
            return self.engine.run(batch, alone)

    def run_each(self, arrays: Iterable[Array]) -> Outputs:
        """Runs one decoded image at a time, which takes the least memory."""
        runs = [self.run(array[np.newaxis]) for array in arrays]
        return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}


def _error(cause: str | None) -> Outcome:
    if cause == PUT_OFF:
        return PutOffError()
    return ImageError(cause) if cause else DecoderError()
