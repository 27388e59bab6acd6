"""Rounding weights to int8, so that every CPU gives the same sums and little accuracy is lost."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# x86 without VNNI adds two neighbouring uint8 x int8 products in 16 bits, and saturates. That
# can't happen while |w0 + w1| <= 128, since 255 * 128 < 2**15. Rounding moves a pair's sum by at
# most 2. Halving the range of every weight, the usual cure, loses far more precision.
_LIMIT = 126.99

_VALUES_AT_ONCE = 2**22  # Bounds the working memory for a dense layer like VGG's first.


def quantize_weights(
    weights: NDArray[np.float32], least_scales: Floats
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Integers shaped like `weights` ([filters, inputs, ...]), and each filter's scale."""
    filters = weights.reshape(*weights.shape[:2], -1)
    integers = np.empty(filters.shape, np.int8)
    scales = np.empty(len(filters), np.float32)
    step = max(1, _VALUES_AT_ONCE // filters[0].size)
    for start in range(0, len(filters), step):
        part = slice(start, start + step)
        values = filters[part].astype(np.float64)
        scales[part] = np.maximum(_peaks(values) / _LIMIT, least_scales[part])
        integers[part] = _round_keeping_sums(values / scales[part, np.newaxis, np.newaxis])
    return integers.reshape(weights.shape), scales


def _peaks(filters: Floats) -> Floats:
    """Each filter's largest weight or pair sum, in onnxruntime's order: inputs vary fastest."""
    row = filters.transpose(0, 2, 1).reshape(len(filters), -1)
    pairs = row[:, :-1:2] + row[:, 1::2]
    peaks: Floats = np.maximum(np.abs(row).max(axis=1), np.abs(pairs).max(axis=1, initial=0))
    return peaks


def _round_keeping_sums(filters: Floats) -> Floats:
    """Rounds up or down so that the errors cancel within each kernel and within each filter.

    Neighbouring activations are alike, and after a ReLU all are positive, so it is mostly the sum
    of the errors that reaches the output. The idea is SQuant's (Guo and others, 2022).
    """
    kernels = filters.sum(axis=2)
    kernel_totals = _apportion(kernels, kernels.sum(axis=1).round())
    return (
        kernel_totals[..., np.newaxis]
        if filters.shape[2] == 1
        else _apportion(filters, kernel_totals)
    )


def _apportion(values: Floats, totals: Floats) -> Floats:
    """Integers that add up to `totals` along the last axis, by the largest remainders."""
    floors = np.floor(values)
    missing = totals - floors.sum(axis=-1)
    raised = np.empty(values.shape, np.bool_)
    by_rank = np.arange(values.shape[-1]) < missing[..., np.newaxis]
    np.put_along_axis(raised, np.argsort(floors - values, axis=-1), by_rank, axis=-1)
    return floors + raised
