"""Chooses activation ranges from histograms, so memory does not grow with the number of images."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from convserve_models.export.int8.plan import Range
from convserve_models.inference.session import Outputs

_BINS = 2048


def least_error_ranges(
    observed: Iterable[Outputs], extremes: Mapping[str, Range]
) -> dict[str, Range]:
    """Narrows each tensor's range. `observed` has the tensors of one image after another."""
    counts = {name: np.zeros(_BINS) for name in extremes}
    for tensors in observed:
        for name, span in extremes.items():
            counts[name] += _histogram(tensors[name].ravel(), *span)
    return {name: _least_squared_error(counts[name], *span) for name, span in extremes.items()}


def _histogram(values: NDArray[np.float32], low: float, high: float) -> NDArray[np.intp]:
    """Leaves out zeros, which quantize exactly. This is several times faster than np.histogram."""
    places = (np.compress(values != 0, values) - low) * (_BINS / max(high - low, 1e-20))
    return np.bincount(places.clip(0, _BINS - 1).astype(np.intp), minlength=_BINS)


def _least_squared_error(counts: NDArray[np.float64], low: float, high: float) -> Range:
    """Balances the error of clipping the tails against that of rounding to coarser steps."""
    centers = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS
    shares = np.linspace(1, 0.1, 46)[:, np.newaxis]
    lows, highs = low * shares, high * shares
    clipped_below = np.square(np.maximum(lows - centers, 0)) @ counts
    clipped_above = np.square(np.maximum(centers - highs, 0)) @ counts
    rounded = counts.sum() * np.square((highs.T - lows) / 255) / 12
    errors = clipped_below[:, np.newaxis] + clipped_above + rounded
    best_low, best_high = np.unravel_index(errors.argmin(), errors.shape)
    return float(f"{lows[best_low, 0]:.5g}"), float(f"{highs[best_high, 0]:.5g}")
