"""What a network's outputs mean: scores, the answer, and how far two variants are apart."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from convserve_models.inference.session import LOGITS, Floats, Outputs

Classes = NDArray[np.intp]


class Head(Protocol):
    """Every array has a row for each image."""

    def probabilities(self, outputs: Outputs) -> Floats: ...

    def ranked(self, outputs: Outputs, top_k: int) -> Classes:
        """The best classes first. Of equal ones, the lowest comes first."""

    def certainty(self, outputs: Outputs) -> Floats:
        """How far the logits are from giving another answer."""

    def correct(self, outputs: Outputs, labels: Classes) -> NDArray[np.bool_]: ...

    def agreement(self, outputs: Outputs, reference: Outputs) -> NDArray[np.bool_]:
        """Whether the two give the same answer."""

    def divergence(self, outputs: Outputs, reference: Outputs) -> float:
        """The mean Kullback-Leibler divergence from the reference, in nats."""


class Softmax:
    """One class for each image."""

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

    def correct(self, outputs: Outputs, labels: Classes) -> NDArray[np.bool_]:
        return np.equal(self.ranked(outputs, 1)[:, 0], labels)

    def agreement(self, outputs: Outputs, reference: Outputs) -> NDArray[np.bool_]:
        return self.correct(outputs, self.ranked(reference, 1)[:, 0])

    def divergence(self, outputs: Outputs, reference: Outputs) -> float:
        found, expected = log_softmax(outputs[LOGITS]), log_softmax(reference[LOGITS])
        return float((np.exp(expected) * (expected - found)).sum(axis=1).mean())


SOFTMAX = Softmax()


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    logs: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logs
