"""Collects the statistics that quantization needs, in two passes over the calibration images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convserve_models.export.int8.equalise import Gains, choose_gains, find_streams, tensor_gains
from convserve_models.export.int8.plan import Plan, Range
from convserve_models.export.int8.ranges import least_error_ranges
from convserve_models.export.int8.survey import by_channel, survey
from convserve_models.inference.session import Floats, Outputs

# Runs the float network, and yields the named tensors of one image after another.
Observe = Callable[[Sequence[str]], Iterable[Outputs]]


class Calibration(NamedTuple):
    """Means and ranges are those of the equalized network."""

    gains: Gains
    means: list[list[float]]  # The channel means of each of the plan's `layer_inputs`.
    ranges: dict[str, list[Range]]  # For its `activations`, by method, in the order to try them.


def calibrate(plan: Plan, observe: Observe) -> Calibration:
    streams = find_streams(plan)
    in_streams = [name for stream in streams for name in stream.tensors]
    seen = survey(observe([*dict.fromkeys(plan.activations + plan.layer_inputs + in_streams)]))
    gains = choose_gains(streams, plan, seen)
    factors = tensor_gains(streams, gains)
    seen |= {name: seen[name].scaled(factor) for name, factor in factors.items()}

    extremes = {}
    for name in plan.activations:
        span = seen[name].lows.min(initial=0), seen[name].highs.max(initial=0)
        low, high = _rounded(np.clip(span, *plan.useful_bounds(name)), digits=5)
        extremes[name] = low, high
    fine = {name: span for name, span in extremes.items() if not seen[name].is_coarse}

    def equalized_tensors() -> Iterator[Outputs]:
        for tensors in observe([*fine]) if fine else ():
            for name in tensors.keys() & factors.keys():
                tensors[name] = by_channel(tensors[name]) * factors[name][:, np.newaxis]
            yield tensors

    clipped = extremes | least_error_ranges(equalized_tensors(), fine)
    return Calibration(
        gains,
        [_rounded(seen[name].means, digits=3) for name in plan.layer_inputs],
        {"least squared error": [*clipped.values()], "min-max": [*extremes.values()]},
    )


def _rounded(values: Floats, digits: int) -> list[float]:
    """Rounding here keeps a stored recipe small, yet it rebuilds exactly the checked network."""
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
