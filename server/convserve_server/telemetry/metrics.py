"""Prometheus metrics. Every label's value comes from the server, so callers can't add series."""

from collections.abc import Collection
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from convserve_models.inference.session import MAX_BATCH
from convserve_server.telemetry.answers import TALLIES

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = [round(step * 10.0**power, 5) for power in range(-4, 2) for step in (1, 2.5, 5)]

_VERSION = ["model", "version"]  # These come first wherever they are.
_RETIRED_VERSIONS = 10  # Their series stay, so that a scrape sees their last counts.

REQUESTS = Counter(
    "convserve_requests", "Requests, and messages of streams.", [*_VERSION, "api", "status"]
)
REQUEST_SECONDS = Histogram(
    "convserve_request_seconds", "The latency of those answered.", _VERSION, buckets=_SECONDS
)
IMAGES = Counter("convserve_images", "Images that a worker took up.", [*_VERSION, "status"])
STAGE_SECONDS = Histogram(
    "convserve_stage_seconds",
    "A batch's decoding and inference, and its longest wait in the queue.",
    [*_VERSION, "stage"],
    buckets=_SECONDS,
)
BATCH_SIZE = Histogram(
    "convserve_batch_size", "Images in a run.", _VERSION, buckets=[1, 2, 4, 8, 16, MAX_BATCH]
)
DRAFT_IMAGES = Counter(
    "convserve_draft_images", "Images that a draft answered or passed on.", [*_VERSION, "outcome"]
)
DRAFT_AUDITS = Counter(
    "convserve_draft_audits",
    "Sampled answers of a draft, by whether the real network gives the same.",
    [*_VERSION, "outcome"],
)
QUEUED_IMAGES = Gauge("convserve_queued_images", "Images admitted and not yet answered.")
QUEUED_BYTES = Gauge("convserve_queued_bytes", "The size of those images.")
READY = Gauge("convserve_ready", "1 while the server wants traffic.")
MODEL_INFO = Gauge(
    "convserve_model_info", "1 for each loaded model.", ["model", "version", "precision", "device"]
)
DEFAULT_VERSION = Gauge(
    "convserve_default_version", "The version that answers calls which name none.", ["model"]
)
REJECTED_BUNDLES = Gauge(
    "convserve_rejected_bundles", "Versions in the watched folders that could not be loaded."
)

_series: dict[tuple[Counter | Histogram, tuple[str, ...]], Any] = {}


def series(metric: Counter | Histogram, *labels: str) -> Any:
    """`metric.labels`, without its checks and its lock on every call."""
    if (found := _series.get((metric, labels))) is None:
        found = _series[metric, labels] = metric.labels(*labels)
    return found


def forget_old_versions(loaded: Collection[tuple[str, str]]) -> None:
    """Or every rollout would add series for good."""
    keys = [*_series]
    retired = [
        v for v in dict.fromkeys(labels[:2] for _, labels in keys) if v[0] and v not in loaded
    ]
    for metric, labels in keys:
        if labels[:2] in retired[:-_RETIRED_VERSIONS]:
            del _series[metric, labels]
            metric.remove(*labels)
            TALLIES.pop(labels[:2], None)
