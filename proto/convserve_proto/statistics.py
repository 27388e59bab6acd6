"""95% confidence intervals, and the test of whether two models differ."""

import math
from statistics import NormalDist

Interval = tuple[float, float]

SIGNIFICANCE = 0.05
_Z = NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)


def share_interval(count: int, total: int) -> Interval:
    """Wilson's score interval, which is also accurate near 0 and 1."""
    center = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return max(center - half, 0), min(center + half, 1)


def difference_interval(gained: int, lost: int, total: int) -> Interval:
    """Agresti and Min's interval for the difference between two accuracies on the same images."""
    center = (gained - lost) / (total + 2)
    half = _Z * math.sqrt(gained + lost + 1 - (gained - lost) * center) / (total + 2)
    return max(center - half, -1), min(center + half, 1)


def p_value(gained: int, lost: int) -> float:
    """McNemar's exact test: how often two equally good models would differ by this much."""
    n = gained + lost
    logs = (
        math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) - n * math.log(2)
        for k in range(min(gained, lost) + 1)
    )
    return min(2 * math.fsum(map(math.exp, logs)), 1)
