"""Finds the layers that int8 harms most, in a number of runs that is bounded at any depth."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convserve_models.inference.heads import Head
from convserve_models.inference.session import LOGITS, Outputs
from convserve_models.progress import Progress

# A mean Kullback-Leibler divergence from FP32, in nats. ImageNet networks that stay under it give
# FP32's top-1 on about 97% of photos.
TOLERABLE_DIVERGENCE = 0.012

_MAX_PROBES = 96  # A deeper network is probed in groups of neighboring layers.
_PROBE_IMAGES = 8
_FLOAT_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2)


class Choice(NamedTuple):
    method: str  # How the activation ranges are chosen.
    float_layers: Sequence[int]


# Quantizes the network as chosen, and returns its outputs for the first N calibration images.
Run = Callable[[Choice, int], Outputs]


def promising_choices(
    run: Run,
    head: Head,
    reference: Outputs,
    methods: Sequence[str],
    layers: int,
    progress: Progress,
) -> Iterator[Choice]:
    """Yields the choices that stay close to FP32, those with the fewest float layers first.

    The other choices follow, the closest first. This is lazy, so a network that does well with no
    float layers is never probed.
    """
    too_far = []
    for float_layers in _growing_sets(run, head, reference, methods[0], layers, progress):
        for method in methods:
            choice = Choice(method, float_layers)
            distance = head.divergence(run(choice, len(reference[LOGITS])), reference)
            if distance <= TOLERABLE_DIVERGENCE:
                yield choice
            else:
                too_far.append((distance, choice))
    yield from (choice for _, choice in sorted(too_far))


def _growing_sets(
    run: Run, head: Head, reference: Outputs, method: str, layers: int, progress: Progress
) -> Iterator[list[int]]:
    """Yields no layers, and then ever more of those that do the most harm when quantized alone."""
    yield []
    if layers < 2:
        return
    groups = [part.tolist() for part in np.array_split(range(layers), min(layers, _MAX_PROBES))]
    few = reference[LOGITS][:_PROBE_IMAGES]
    harms = []
    for group in progress.track(groups, "Finding sensitive layers"):
        others = [layer for layer in range(layers) if layer not in group]
        # On so few images, the error of all logits is steadier than their divergence.
        harms.append(head.error(run(Choice(method, others), len(few)), {LOGITS: few}))
    ranked = [layer for place in np.argsort(harms)[::-1] for layer in groups[place]]
    for count in sorted({math.ceil(share * layers) for share in _FLOAT_SHARES}):
        yield sorted(ranked[:count])
