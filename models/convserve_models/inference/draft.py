"""A small network that answers the pictures it is sure of, in front of the real one."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging import assemble, decoded_once
from convserve_models.imaging.batch import Failures, recording_failure
from convserve_models.inference.predictor import Outcome, Predictor
from convserve_models.inference.session import LOGITS, Floats
from convserve_proto import ImageSource


@dataclass(frozen=True)
class DraftedPredictor(Predictor):
    """It takes images in `predict`. Decoded batches, in `run`, go to the real network."""

    real: Predictor
    recipe: Preprocessing
    draft: Predictor
    draft_recipe: Preprocessing
    threshold: float  # The least certainty at which the draft answers.

    @classmethod
    def of(
        cls,
        real: Predictor,
        recipe: Preprocessing,
        draft: Predictor,
        draft_recipe: Preprocessing,
        threshold: float,
    ) -> Self:
        parts = real.precision, real.decoder, real.engine, real.head
        return cls(*parts, real, recipe, draft, draft_recipe, threshold)

    def predict(
        self, inputs: Sequence[ImageSource], top_k: Sequence[int], alone: bool = False
    ) -> list[Outcome]:
        """The draft sees one picture at a time, so its choice never depends on the batch."""
        started, inference_seconds = time.perf_counter(), 0.0
        failures, logits = Failures(), list[Floats]()
        unsure = {}  # The real network's view, by the picture's row in `logits`.
        for number, image in enumerate(inputs):
            with contextlib.ExitStack() as stack:
                with recording_failure(failures, number):
                    view = stack.enter_context(decoded_once(image, self.recipe))
                    pixels = assemble([view(self.draft_recipe)], self.draft_recipe)
                if number in failures:
                    continue
                before = time.perf_counter()
                outputs = self.draft.engine.run(pixels, alone)
                inference_seconds += time.perf_counter() - before
                if not self.head.certainty(outputs)[0] >= self.threshold:
                    unsure[len(logits)] = view(self.recipe)
                logits.append(outputs[LOGITS][0])

        pixels, merged = assemble([*unsure.values()], self.recipe), np.array(logits)
        decode_seconds = time.perf_counter() - started - inference_seconds
        if unsure:
            merged[[*unsure]] = self.engine.run(pixels, alone)[LOGITS]
        drafted = set(range(len(logits))).difference(unsure)
        return self._outcomes({LOGITS: merged}, failures, top_k, started, decode_seconds, drafted)
