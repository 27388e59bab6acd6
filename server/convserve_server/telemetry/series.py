"""The Prometheus series of each model version.

They change with every request, so they are plain numbers that become metrics only when scraped.
Every label's value comes from the server, so callers can't add series.
"""

import bisect
import itertools
import threading
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from convserve_models.inference.session import MAX_BATCH

STAGES = ("queue", "decode", "inference")

_SECONDS = [round(step * 10.0**power, 5) for power in range(-4, 2) for step in (1, 2.5, 5)]
_BATCH_SIZES = (1, 2, 4, 8, 16, MAX_BATCH)
_PROBABILITIES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_RETIRED_VERSIONS = 10  # Their series stay, so that a scrape sees their last counts.


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def sample(self) -> tuple[list[tuple[str, int]], float]:
        """The cumulative buckets and the sum."""
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return [*zip(bounds, itertools.accumulate(self._counts), strict=True)], self._sum


class Series:
    """The event loop alone counts requests. Workers count the rest, while they hold `lock`."""

    def __init__(self, model: str, version: str) -> None:
        self.model, self.version = model, version
        self.requests = Counter[tuple[str, str]]()  # By API and status.
        self.request_seconds = Histogram(_SECONDS)
        self.lock = threading.Lock()
        self.images = Counter[str]()
        self.batch_size = Histogram(_BATCH_SIZES)
        self.stage_seconds = [Histogram(_SECONDS) for _ in STAGES]
        self.draft_images = Counter[str]()
        self.draft_audits = Counter[str]()
        self.confidence = Histogram(_PROBABILITIES)
        self.predictions = Counter[str]()


NO_MODEL = Series("", "")  # For requests that fail before their model is found.
_versions: dict[tuple[str, int], Series] = {}


def series_of(model: str, version: int) -> Series:
    """A version that is loaded again continues its series."""
    return _versions.setdefault((model, version), Series(model, str(version)))


def forget_old_versions(loaded: Container[Series]) -> None:
    """Otherwise every rollout would add series forever."""
    retired = [key for key, series in [*_versions.items()] if series not in loaded]
    for key in retired[:-_RETIRED_VERSIONS]:
        del _versions[key]


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"convserve_{name}", meaning, labels=["model", "version", *labels])


def _histogram(name: str, meaning: str, *labels: str) -> HistogramMetricFamily:
    return HistogramMetricFamily(f"convserve_{name}", meaning, labels=["model", "version", *labels])


class _Collector(Collector):
    def collect(self) -> Iterator[Metric]:
        requests = _counter("requests", "Requests, and messages of streams.", "api", "status")
        latency = _histogram("request_seconds", "The latency of successful requests.")
        images = _counter("images", "Images that a worker processed.", "status")
        batch_size = _histogram("batch_size", "The number of images in a batch.")
        stages = _histogram(
            "stage_seconds", "A batch's queue, decoding and inference times.", "stage"
        )
        drafted = _counter("draft_images", "Images that a draft answered or passed on.", "outcome")
        audits = _counter(
            "draft_audits", "Sampled draft answers, by whether the main network agrees.", "outcome"
        )
        confidence = _histogram("confidence", "The probability of the top class.")
        predictions = _counter("predictions", "Answers by their class or tags.", "label")

        versions = [*_versions.values()]
        for series in (NO_MODEL, *versions):
            for labels, count in series.requests.items():
                requests.add_metric([series.model, series.version, *labels], count)
        for series in versions:
            own = [series.model, series.version]
            with series.lock:
                latency.add_metric(own, *series.request_seconds.sample())
                batch_size.add_metric(own, *series.batch_size.sample())
                confidence.add_metric(own, *series.confidence.sample())
                for stage, seconds in zip(STAGES, series.stage_seconds, strict=True):
                    stages.add_metric([*own, stage], *seconds.sample())
                for family, counts in (
                    (images, series.images),
                    (drafted, series.draft_images),
                    (audits, series.draft_audits),
                    (predictions, series.predictions),
                ):
                    for label, count in counts.items():
                        family.add_metric([*own, label], count)
        yield from (requests, latency, images, batch_size, stages)
        yield from (drafted, audits, confidence, predictions)


REGISTRY.register(_Collector())
