"""Choosing activation ranges from histograms, whose size does not grow with the images."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from convserve_models.errors import ModelError
from convserve_models.export.int8.plan import Range

_BINS = 2048


def candidate_ranges(
    observed: Iterable[Sequence[NDArray[np.float32]]],
) -> dict[str, list[Range]]:
    """A range for each activation, by each method, the method that usually does best first.

    `observed` yields every activation of one image after another. It is gone through twice.
    """
    seen = np.array([[(a.min(), a.max()) for a in activations] for activations in observed])
    if not np.isfinite(seen).all():
        raise ModelError("The network gives NaN or infinity on these images. Check its weights.")
    lows, highs = seen[..., 0].min(axis=0, initial=0), seen[..., 1].max(axis=0, initial=0)
    extremes = [(float(low), float(high)) for low, high in zip(lows, highs, strict=True)]

    counts = np.zeros((len(extremes), _BINS))
    for activations in observed:
        for histogram, values, span in zip(counts, activations, extremes, strict=True):
            histogram += np.histogram(values[values != 0], _BINS, span)[0]  # Zero is always exact.
    least_error = [_least_squared_error(h, *span) for h, span in zip(counts, extremes, strict=True)]
    return {"least squared error": least_error, "min-max": extremes}


def _least_squared_error(counts: NDArray[np.float64], low: float, high: float) -> Range:
    """Balances the error of clipping the tails against that of rounding to coarser steps."""
    centres = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS
    shares = np.linspace(1, 0.1, 46)[:, np.newaxis]
    lows, highs = low * shares, high * shares
    clipped_below = np.square(np.maximum(lows - centres, 0)) @ counts
    clipped_above = np.square(np.maximum(centres - highs, 0)) @ counts
    rounded = counts.sum() * np.square((highs.T - lows) / 255) / 12
    errors = clipped_below[:, np.newaxis] + clipped_above + rounded
    best_low, best_high = np.unravel_index(errors.argmin(), errors.shape)
    return float(f"{lows[best_low, 0]:.5g}"), float(f"{highs[best_high, 0]:.5g}")
