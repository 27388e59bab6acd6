"""Prometheus gauges of the server's state."""

from prometheus_client import Gauge

QUEUED_IMAGES = Gauge("convserve_queued_images", "Images admitted and not yet answered.")
QUEUED_BYTES = Gauge("convserve_queued_bytes", "The size of the queued images.")
READY = Gauge("convserve_ready", "1 while the server is ready for traffic.")
MODEL_INFO = Gauge(
    "convserve_model_info", "1 for each loaded model.", ["model", "version", "precision", "device"]
)
DEFAULT_VERSION = Gauge(
    "convserve_default_version", "The version that answers calls which name none.", ["model"]
)
REJECTED_BUNDLES = Gauge(
    "convserve_rejected_bundles", "Versions in the watched folders that could not be loaded."
)
