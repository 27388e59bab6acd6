"""Networks, bundles, and the preprocessing and runtime that export and serving share."""

import os

# onnxruntime reads this once, on import, and torch's exporter may be what imports it first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
