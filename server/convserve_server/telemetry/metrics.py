"""Prometheus metrics. Every label's value comes from the server, so callers can't add series."""

import functools
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from convserve_models.inference.session import MAX_BATCH

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = [round(step * 10.0**power, 5) for power in range(-4, 2) for step in (1, 2.5, 5)]

REQUESTS = Counter(
    "convserve_requests", "Requests, and messages of streams.", ["api", "model", "status"]
)
REQUEST_SECONDS = Histogram(
    "convserve_request_seconds", "The latency of those answered.", ["model"], buckets=_SECONDS
)
IMAGES = Counter("convserve_images", "Images that a worker took up.", ["model", "status"])
STAGE_SECONDS = Histogram(
    "convserve_stage_seconds",
    "A batch's decoding and inference, and its longest wait in the queue.",
    ["model", "stage"],
    buckets=_SECONDS,
)
BATCH_SIZE = Histogram(
    "convserve_batch_size", "Images in a run.", ["model"], buckets=[1, 2, 4, 8, 16, MAX_BATCH]
)
DRAFT_IMAGES = Counter(
    "convserve_draft_images", "Images that a draft answered or passed on.", ["model", "outcome"]
)
DRAFT_AUDITS = Counter(
    "convserve_draft_audits",
    "Sampled answers of a draft, by whether the real network gives the same.",
    ["model", "outcome"],
)
QUEUED_IMAGES = Gauge("convserve_queued_images", "Images admitted and not yet answered.")
QUEUED_BYTES = Gauge("convserve_queued_bytes", "The size of those images.")
READY = Gauge("convserve_ready", "1 while the server wants traffic.")
MODEL_INFO = Gauge(
    "convserve_model_info", "1 for each loaded model.", ["model", "version", "precision", "device"]
)
REJECTED_BUNDLES = Gauge(
    "convserve_rejected_bundles", "Versions in the watched folders that could not be loaded."
)


@functools.cache
def series(metric: Counter | Histogram, *labels: str) -> Any:
    """`metric.labels`, without its checks and its lock on every call."""
    return metric.labels(*labels)
