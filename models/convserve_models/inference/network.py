"""One graph of a bundle, and the answers that it has to give on the device that runs it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from convserve_models.bundle import Bundle
from convserve_models.bundle.held import File, HeldFile
from convserve_models.bundle.manifest import Draft
from convserve_models.errors import ModelError
from convserve_models.imaging import normalised
from convserve_models.inference.engine import Array
from convserve_models.inference.heads import HEADS, Head
from convserve_models.inference.predictor import Predictor
from convserve_models.inference.session import LOGITS, Floats


def logit_distance(logits: Floats, reference: Floats) -> float:
    """The worst image's RMS difference, relative to the spread of its logits where that is over 1.

    It is NaN if any logit is, so test it with `not distance <= tolerance`.
    """
    rms = np.sqrt(np.square(logits - reference).mean(axis=1))
    return float((rms / np.maximum(reference.std(axis=1), 1)).max())


@dataclass(frozen=True)
class Network:
    precision: str
    graph: File
    weights: File
    known_inputs: Array
    known_logits: Floats
    tolerance: float
    head: Head

    @classmethod
    def for_pixels(cls, bundle: Bundle, precision: str, device: str = "") -> Self:
        variant = bundle.manifest.variants[precision]
        graph, weights = bundle.folder / variant.graph_for(device), bundle.weights(precision)
        known = bundle.known_pixels, bundle.known_logits[precision]
        return cls(
            precision, graph, weights, *known, variant.tolerance, HEADS[bundle.manifest.head]
        )

    @classmethod
    def for_tensors(cls, bundle: Bundle, precision: str) -> Self:
        """The plain graph, which takes normalized floats."""
        return replace(
            cls.for_pixels(bundle, precision),
            graph=bundle.folder / bundle.manifest.variants[precision].plain_graph,
            known_inputs=normalised(bundle.known_pixels, bundle.manifest.preprocessing),
        )

    @classmethod
    def for_draft(cls, bundle: Bundle, draft: Draft) -> Self:
        folder = bundle.folder
        files = folder / draft.pixels_graph, folder / draft.weights
        pixels, logits = (
            np.load(folder / name) for name in (draft.known_pixels, draft.known_logits)
        )
        return cls(
            draft.precision, *files, pixels, logits, draft.tolerance, HEADS[bundle.manifest.head]
        )

    def held(self) -> Self:
        """It can then be loaded even if its bundle has been deleted."""
        folder = self.graph.parent
        return replace(
            self,
            graph=HeldFile(folder / self.graph.name),
            weights=HeldFile(folder / self.weights.name),
        )

    def check(self, predictor: Predictor) -> None:
        """Warms it up, and raises ModelError unless every mode gives the known answers."""
        count = len(self.known_inputs)
        for size, alone in predictor.engine.modes:
            for first in range(count):
                rows = (first + np.arange(size)) % count
                logits = predictor.run(self.known_inputs[rows], alone)[LOGITS]
                if not (gap := logit_distance(logits, self.known_logits[rows])) <= self.tolerance:
                    exact = self.precision == "fp32"
                    remedy = "Export it again on this machine" if exact else "Use --precision fp32"
                    raise ModelError(
                        f"The {self.precision} network in {self.graph.parent} gives wrong answers "
                        f"on this {predictor.engine.device}: its logits differ from those recorded "
                        f"at export by {gap:.2g}, and the limit is {self.tolerance:.2g}. {remedy}."
                    )
