"""Images in, ranked classes out. Serving, `convserve.load` and export's checks all run this."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convserve_models.errors import DecoderError, ImageError
from convserve_models.inference.engine import Array, Decoder, Engine
from convserve_models.inference.heads import Head
from convserve_models.inference.session import Floats, Outputs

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

    def output(self, name: str) -> Floats:
        values: Floats = self.batch.outputs[name][self.row]
        return values


Outcome = Answer | ImageError | DecoderError


@dataclass(frozen=True)
class Predictor:
    """It works in the calling thread, and threads may share it."""

    precision: str
    decoder: Decoder
    engine: Engine
    head: Head

    def predict(
        self, inputs: Sequence[Any], top_k: Sequence[int], alone: bool = False
    ) -> list[Outcome]:
        """One outcome for each input, with that input's `top_k` classes. A bad image fails alone.

        It takes up to `engine.max_batch` inputs, of the kind that its decoder takes.
        """
        started = time.perf_counter()
        with self.decoder.decode(inputs, alone) as (decoded, failures):
            decoded_at = time.perf_counter()
            good = [number for number in range(len(inputs)) if number not in failures]
            outputs = self.engine.run(decoded, alone) if good else {}

        outcomes: dict[int, Outcome] = {
            number: ImageError(cause) if cause else DecoderError()
            for number, cause in failures.items()
        }
        if good:
            outputs[PROBABILITIES] = self.head.probabilities(outputs)
            ranked = self.head.ranked(outputs, max(top_k))
            best = outputs[PROBABILITIES][np.arange(len(good))[:, np.newaxis], ranked]
            seconds = decoded_at - started, time.perf_counter() - decoded_at
            batch = Batch(outputs, len(good), started, *seconds)
            rows = zip(good, ranked.tolist(), best.tolist(), strict=True)
            for row, (number, classes, probabilities) in enumerate(rows):
                count = top_k[number]
                outcomes[number] = Answer(classes[:count], probabilities[:count], batch, row)
        return [outcomes[number] for number in range(len(inputs))]

    def run(self, array: Array, alone: bool = False) -> Outputs:
        """For a batch that is decoded already."""
        with self.decoder.place(array) as batch:
            return self.engine.run(batch, alone)

    def run_each(self, arrays: Iterable[Array]) -> Outputs:
        """Runs one decoded image at a time, which takes the least memory."""
        runs = [self.run(array[np.newaxis]) for array in arrays]
        return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
