"""onnxruntime, set up in one way for calibration, export checks and serving."""

from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from convserve_models.bundle.held import File
from convserve_models.errors import ModelError

Floats = NDArray[np.float32]
Outputs = dict[str, Floats]  # By name, each with a row for each image.
LOGITS, EMBEDDING = "logits", "embedding"

# Export checks this size, and the server never exceeds it, which bounds onnxruntime's memory.
MAX_BATCH = 32

_CPU = "CPUExecutionProvider"

Provider = tuple[str, dict[str, Any]]  # Its name and its options.


def load_graph(
    graph: bytes, weights: File, provider: Provider, threads: int
) -> onnxruntime.InferenceSession:
    """Raises ModelError where onnxruntime would fall back to the CPU for the whole session."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures are raised, and need not be printed as well.
    options.intra_op_num_threads = threads
    # Threads may spin between the layers of a run, but not after it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # This copies the weights. Left to itself onnxruntime maps the file, so that overwriting a
    # bundle would change or crash a running server.
    data = np.frombuffer(weights.read_bytes(), np.uint8)
    options.add_external_initializers_from_files_in_memory([weights.name], [data], [len(data)])
    name, _ = provider
    if name != _CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        # The flag stops it when creating the session fails, and later when a run does.
        session = onnxruntime.InferenceSession(graph, options, [provider], enable_fallback=False)
    except Exception as error:  # Its errors share no base class.
        raise ModelError(f"onnxruntime can't load the network with {name}: {error}") from error
    if session.get_providers()[0] != name:
        raise ModelError(f"onnxruntime could not start {name}.")
    return session


class Session:
    """A graph with one input, on the CPU. Threads may run it at once."""

    def __init__(self, graph: bytes, weights: File, threads: int) -> None:
        self._session = load_graph(graph, weights, (_CPU, {}), threads)
        self._input = self._session.get_inputs()[0].name
        self.outputs = [output.name for output in self._session.get_outputs()]

    def run(self, batch: NDArray[Any]) -> Outputs:
        values = self._session.run(self.outputs, {self._input: batch})
        return dict(zip(self.outputs, values, strict=True))
