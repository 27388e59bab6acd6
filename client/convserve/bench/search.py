"""The steps of the search for the highest rate that meets a target."""

from collections.abc import Iterable, Mapping

from convserve.bench.plan import Thresholds
from convserve.bench.report import Report

_PRECISION = 1.05
_LOWEST_SHARE = 1 / 40  # The search gives up at this share of the capacity.
_MAX_TRIALS = 12


def next_rate(capacity: float, trials: Mapping[float, bool]) -> float | None:
    """`trials` says whether each rate so far passed. Returns None when the search is over."""
    passed = max((rate for rate, ok in trials.items() if ok), default=None)
    failed = min((rate for rate, ok in trials.items() if not ok), default=None)
    if passed and failed:
        rate = (passed * failed) ** 0.5 if failed > passed * _PRECISION else 0
    elif passed:
        rate = passed * 1.5
    else:
        rate = failed / 2 if failed else capacity * 0.8
    if rate <= capacity * _LOWEST_SHARE or len(trials) >= _MAX_TRIALS:
        return None
    return float(f"{rate:.3g}")


def highest_passing(reports: Iterable[Report], target: Thresholds) -> Report | None:
    """Returns the finished open-loop run with the highest rate that met the target."""
    passing = (r for r in reports if r.rate and not r.interrupted and not target.failures(r))
    return max(passing, key=lambda report: report.rate or 0, default=None)
