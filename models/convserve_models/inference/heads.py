"""What a network's outputs mean: scores, the answer, and how far two variants are apart."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from convserve_models.inference.session import LOGITS, Floats, Outputs
from convserve_proto.files.labelled import ImageSet

Classes = NDArray[np.intp]
Labels = NDArray[Any]  # In the form that a head gives them.


class Head(Protocol):
    """Every array has a row for each image."""

    def labels(self, images: ImageSet, names: Sequence[str]) -> Labels:
        """The correct answers. Raises DatasetError unless every image has one."""

    def probabilities(self, outputs: Outputs) -> Floats: ...

    def ranked(self, outputs: Outputs, top_k: int) -> Classes:
        """The best classes first. Of equal ones, the lowest comes first."""

    def certainty(self, outputs: Outputs) -> Floats:
        """How far the logits are from giving another answer."""

    def correct(self, outputs: Outputs, labels: Labels) -> NDArray[np.bool_]: ...

    def agreement(self, outputs: Outputs, reference: Outputs) -> NDArray[np.bool_]:
        """Whether the two give the same answer."""

    def divergence(self, outputs: Outputs, reference: Outputs) -> float:
        """The mean Kullback-Leibler divergence from the reference, in nats."""

    def error(self, outputs: Outputs, reference: Outputs) -> float:
        """The mean squared difference in the logits, without any that changes no probability."""


class Softmax:
    """One class for each image."""

    def labels(self, images: ImageSet, names: Sequence[str]) -> Labels:
        return np.array(images.classes(names))

    def probabilities(self, outputs: Outputs) -> Floats:
        logits = outputs[LOGITS]
        weights: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        return weights

    def ranked(self, outputs: Outputs, top_k: int) -> Classes:
        costs = -outputs[LOGITS]
        if costs.shape[1] > 16 * top_k:  # A stable sort is slow, except over equal values.
            limit = np.partition(costs, top_k, axis=1)[:, top_k, np.newaxis]
            costs[costs > limit] = np.inf
        return np.argsort(costs, axis=1, kind="stable")[:, :top_k]

    def certainty(self, outputs: Outputs) -> Floats:
        best_last = np.partition(outputs[LOGITS], -2, axis=1)
        return best_last[:, -1] - best_last[:, -2]

    def correct(self, outputs: Outputs, labels: Labels) -> NDArray[np.bool_]:
        return np.equal(self.ranked(outputs, 1)[:, 0], labels)

    def agreement(self, outputs: Outputs, reference: Outputs) -> NDArray[np.bool_]:
        return self.correct(outputs, self.ranked(reference, 1)[:, 0])

    def divergence(self, outputs: Outputs, reference: Outputs) -> float:
        found, expected = log_softmax(outputs[LOGITS]), log_softmax(reference[LOGITS])
        return float((np.exp(expected) * (expected - found)).sum(axis=1).mean())

    def error(self, outputs: Outputs, reference: Outputs) -> float:
        return float((outputs[LOGITS] - reference[LOGITS]).var(axis=1).mean())


class Sigmoid:
    """Any number of tags for each image. Its answer is those whose logit is not negative."""

    def labels(self, images: ImageSet, names: Sequence[str]) -> Labels:
        present = np.zeros((len(images.paths), len(names)), np.bool_)
        for row, tags in zip(present, images.tags(names), strict=True):
            row[[*tags]] = True
        return present

    def probabilities(self, outputs: Outputs) -> Floats:
        values: Floats = np.exp(-np.logaddexp(0, -outputs[LOGITS]))
        return values

    def ranked(self, outputs: Outputs, top_k: int) -> Classes:
        return SOFTMAX.ranked(outputs, top_k)

    def certainty(self, outputs: Outputs) -> Floats:
        nearest: Floats = np.abs(outputs[LOGITS]).min(axis=1)
        return nearest

    def correct(self, outputs: Outputs, labels: Labels) -> NDArray[np.bool_]:
        return np.asarray(np.equal(outputs[LOGITS] >= 0, labels).all(axis=1))

    def agreement(self, outputs: Outputs, reference: Outputs) -> NDArray[np.bool_]:
        return self.correct(outputs, reference[LOGITS] >= 0)

    def divergence(self, outputs: Outputs, reference: Outputs) -> float:
        found, exact = outputs[LOGITS], reference[LOGITS]
        each = np.logaddexp(0, found) - np.logaddexp(0, exact)
        return float((each - self.probabilities(reference) * (found - exact)).sum(axis=1).mean())

    def error(self, outputs: Outputs, reference: Outputs) -> float:
        return float(np.square(outputs[LOGITS] - reference[LOGITS]).mean())


SOFTMAX = Softmax()
HEADS: dict[str, Head] = {"softmax": SOFTMAX, "sigmoid": Sigmoid()}


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    logs: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logs
