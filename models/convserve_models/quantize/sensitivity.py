"""Finding the layers that int8 harms most, in a number of runs that no network can raise."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convserve_models.progress import Progress
from convserve_models.runtime import Logits

# A mean Kullback-Leibler divergence from FP32, in nats. ImageNet networks that stay under it give
# FP32's top-1 on about 97% of photos.
TOLERABLE_DIVERGENCE = 0.012

_MAX_PROBES = 96  # A deeper network is probed in runs of neighbouring layers.
_PROBE_IMAGES = 8
_FLOAT_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2)


class Choice(NamedTuple):
    method: str  # Of the activation ranges.
    float_layers: Sequence[int]


# The logits of the quantized network for the first so many calibration images.
Run = Callable[[Choice, int], Logits]


def promising_choices(
    run: Run, reference: Logits, methods: Sequence[str], layers: int, progress: Progress
) -> Iterator[Choice]:
    """First those that stay close to FP32, with the fewest float layers first. Then the closest.

    It is lazy: a network that does well with no float layer is never probed.
    """
    too_far = []
    for float_layers in _growing_sets(run, reference, methods[0], layers, progress):
        for method in methods:
            choice = Choice(method, float_layers)
            distance = divergence(run(choice, len(reference)), reference)
            if distance <= TOLERABLE_DIVERGENCE:
                yield choice
            else:
                too_far.append((distance, choice))
    yield from (choice for _, choice in sorted(too_far))


def _growing_sets(
    run: Run, reference: Logits, method: str, layers: int, progress: Progress
) -> Iterator[list[int]]:
    """No layer, and then more and more of those that do most harm when quantized alone."""
    yield []
    if layers < 2:
        return
    groups = [part.tolist() for part in np.array_split(range(layers), min(layers, _MAX_PROBES))]
    few = reference[:_PROBE_IMAGES]
    harms = []
    for group in progress.track(groups, "Finding sensitive layers"):
        others = [layer for layer in range(layers) if layer not in group]
        # On so few images, the error of all logits is steadier than their divergence.
        harms.append((run(Choice(method, others), len(few)) - few).var(axis=1).sum())
    ranked = [layer for place in np.argsort(harms)[::-1] for layer in groups[place]]
    for count in sorted({math.ceil(share * layers) for share in _FLOAT_SHARES}):
        yield sorted(ranked[:count])


def divergence(logits: Logits, reference: Logits) -> float:
    expected = log_softmax(reference)
    return float((np.exp(expected) * (expected - log_softmax(logits))).sum(axis=1).mean())


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max(axis=1, keepdims=True)
    logs: Logits = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logs
