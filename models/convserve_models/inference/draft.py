"""A small network that answers when it is confident, and otherwise defers to the main one."""

import contextlib
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging import Pixels, assemble, decoded_once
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
        self,
        inputs: Sequence[ImageSource],
        top_k: Sequence[int],
        alone: bool = False,
        embedding: Container[int] = (),
    ) -> list[Outcome]:
        """The draft sees one image at a time, so its choice never depends on the batch."""
        started, inference_seconds = time.perf_counter(), 0.0
        failures = Failures()
        # By position in the batch: the draft's logits, or else the real network's view.
        sure, unsure = dict[int, Floats](), dict[int, Pixels]()
        for number, image in enumerate(inputs):
            with contextlib.ExitStack() as stack:
                with recording_failure(failures, number):
                    view = stack.enter_context(decoded_once(image, self.recipe))
                    pixels = view(self.recipe if number in embedding else self.draft_recipe)
                if number in failures:
                    continue
                if number in embedding:
                    unsure[number] = pixels
                    continue
                batch, before = assemble([pixels], self.draft_recipe), time.perf_counter()
                outputs = self.draft.engine.run(batch, alone)
                inference_seconds += time.perf_counter() - before
                if self.head.certainty(outputs)[0] >= self.threshold:
                    sure[number] = outputs[LOGITS][0]
                else:
                    unsure[number] = view(self.recipe)

        batch = assemble([*unsure.values()], self.recipe)
        decode_seconds = time.perf_counter() - started - inference_seconds
        drafted = np.array([number in sure for number in sorted(sure.keys() | unsure.keys())])
        merged = self.engine.run(batch, alone) if unsure else {LOGITS: np.array([*sure.values()])}
        if sure and unsure:
            for name, values in merged.items():
                merged[name] = np.zeros((len(drafted), values.shape[1]), np.float32)
                merged[name][~drafted] = values
            merged[LOGITS][drafted] = [*sure.values()]
        rows = set(np.flatnonzero(drafted).tolist())
        return self._outcomes(merged, failures, top_k, started, decode_seconds, rows)
