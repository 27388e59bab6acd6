"""Rounds weights to int8, so that every CPU gives the same sums and little accuracy is lost."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# x86 without VNNI adds two neighboring uint8 x int8 products in 16 bits, and saturates. That
# can't happen while |w0 + w1| <= 128, since 255 * 128 < 2**15. Rounding moves a pair's sum by at
# most 2. Halving the range of every weight, the usual fix, loses far more precision.
_LIMIT = 126.99

_VALUES_AT_ONCE = 2**22  # Bounds the working memory for a dense layer like VGG's first.


def least_scales(bias: Floats, input_scale: float) -> Floats:
    """A filter that training shrank to nothing still needs a scale at which its bias fits."""
    return np.maximum(np.abs(bias) / input_scale / 2**30, 1e-12)


def quantize_weights(
    weights: NDArray[np.float32], least: Floats, shifting: bool = False
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Returns integers shaped like `weights` ([filters, inputs, ...]), and each filter's scale.

    Set `shifting` if the filters will be placed at other offsets, where their weights pair up
    differently.
    """
    filters = weights.reshape(*weights.shape[:2], -1)
    integers = np.empty(filters.shape, np.int8)
    scales = np.empty(len(filters), np.float32)
    step = max(1, _VALUES_AT_ONCE // filters[0].size)
    for start in range(0, len(filters), step):
        part = slice(start, start + step)
        values = filters[part].astype(np.float64)
        scales[part] = np.maximum(_peaks(values, shifting) / _LIMIT, least[part])
        integers[part] = _round_keeping_sums(values / scales[part, np.newaxis, np.newaxis])
    return integers.reshape(weights.shape), scales


def mean_errors(
    weights: NDArray[np.float32],
    integers: NDArray[np.int8],
    scales: NDArray[np.float32],
    input_means: Floats,
) -> Floats:
    """The mean error that rounding adds to each filter's output, which its bias can subtract."""
    groups = len(input_means) // weights.shape[1]
    shape = groups, len(weights) // groups, weights.shape[1], -1
    means = input_means.reshape(groups, -1)
    rounded, exact = (
        np.einsum("gfik,gi->gf", values.reshape(shape), means).ravel()
        for values in (integers, weights)
    )
    errors: Floats = rounded * scales - exact
    return errors


def _peaks(filters: Floats, shifting: bool) -> Floats:
    """Each filter's largest weight or pair sum, in onnxruntime's order: inputs vary fastest."""
    row = filters.transpose(0, 2, 1).reshape(len(filters), -1)
    pairs = (row[:, :-1] + row[:, 1:])[:, :: 1 if shifting else 2]
    peaks: Floats = np.maximum(np.abs(row).max(axis=1), np.abs(pairs).max(axis=1, initial=0))
    return peaks


def _round_keeping_sums(filters: Floats) -> Floats:
    """Rounds up or down so that the errors cancel within each kernel and within each filter.

    Neighboring activations are alike, and after a ReLU all are positive, so it is mostly the sum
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
