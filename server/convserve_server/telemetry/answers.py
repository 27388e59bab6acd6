"""Confidence and predicted classes. They change with every image, so counting has to be cheap."""

import bisect
import collections
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_BOUNDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MAX_LABELS = 200  # Those that turn up first, which the common ones do.
_OTHER = "(other)"


class AnswerTally:
    """One version's."""

    def __init__(self) -> None:
        self.lock, self.labels = threading.Lock(), collections.Counter[str]()
        self.buckets, self.total = [0] * (len(_BOUNDS) + 1), 0.0

    def add(self, confidences: Sequence[float], labels: Iterable[str]) -> None:
        with self.lock:
            self.total += sum(confidences)
            for confidence in confidences:
                self.buckets[bisect.bisect_left(_BOUNDS, confidence)] += 1
            for label in labels:
                named = label in self.labels or len(self.labels) < _MAX_LABELS
                self.labels[label if named else _OTHER] += 1


TALLIES: collections.defaultdict[tuple[str, ...], AnswerTally] = collections.defaultdict(
    AnswerTally
)


class _Answers(Collector):
    def collect(self) -> Iterator[Metric]:
        names, bounds = ["model", "version"], [*map(str, _BOUNDS), "+Inf"]
        confidence = HistogramMetricFamily(
            "convserve_confidence", "The probability of the best class.", labels=names
        )
        predictions = CounterMetricFamily(
            "convserve_predictions", "Answers by their class or tags.", labels=[*names, "label"]
        )
        for version, tally in [*TALLIES.items()]:
            with tally.lock:
                counts = itertools.accumulate(tally.buckets)
                confidence.add_metric(version, [*zip(bounds, counts, strict=True)], tally.total)
                for label, count in tally.labels.items():
                    predictions.add_metric([*version, label], count)
        yield from (confidence, predictions)


REGISTRY.register(_Answers())
