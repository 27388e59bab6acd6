"""onnxruntime, set up in one way for calibration, export checks and serving."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from convserve_models.errors import ModelError

Device = Literal["cpu", "cuda"]
Logits = NDArray[np.float32]

# Export checks this size, and the server never exceeds it, which bounds onnxruntime's memory.
MAX_BATCH = 32

_CUDA = "CUDAExecutionProvider"
_PROVIDERS = {
    "cpu": ("CPUExecutionProvider", {}),
    "cuda": (_CUDA, {"use_tf32": 0}),  # TF32 keeps 10 bits, which is not PyTorch's FP32 answer.
}


def cuda_is_installed() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


def logit_distance(logits: Logits, reference: Logits) -> float:
    """The worst image's RMS difference, relative to the spread of its logits where that is over 1.

    It is NaN if any logit is, so test it with `not distance <= tolerance`.
    """
    rms = np.sqrt(np.square(logits - reference).mean(axis=1))
    return float((rms / np.maximum(reference.std(axis=1), 1)).max())


class Session:
    """A graph with one input, on exactly the device asked for. Threads may run it at once."""

    def __init__(self, graph: bytes, weights: Path, device: Device, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised, and need not be printed as well.
        options.intra_op_num_threads = threads
        # Threads may spin between the layers of a run, but not after it.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # This copies the weights. Left to itself onnxruntime maps the file, so that overwriting
        # a bundle would change or crash a running server.
        mapped = np.memmap(weights, mode="r")
        options.add_external_initializers_from_files_in_memory(
            [weights.name], [mapped], [len(mapped)]
        )
        if device == "cuda":
            _prepare_cuda(options)
        provider = _PROVIDERS[device]
        try:
            self._session = onnxruntime.InferenceSession(
                graph, options, [provider], enable_fallback=False
            )
        except Exception as error:  # Its errors share no base class.
            raise ModelError(f"onnxruntime can't load the network on {device}: {error}") from error
        self._input = self._session.get_inputs()[0].name

    def outputs(self, batch: NDArray[Any]) -> list[NDArray[np.float32]]:
        outputs: list[NDArray[np.float32]] = self._session.run(None, {self._input: batch})
        return outputs

    def run(self, batch: NDArray[Any]) -> Logits:
        return self.outputs(batch)[0]

    def run_each(self, images: Iterable[NDArray[Any]]) -> Logits:
        """Runs one image at a time, which takes the least memory."""
        return np.concatenate([self.run(image[np.newaxis]) for image in images])


def _prepare_cuda(options: onnxruntime.SessionOptions) -> None:
    if not cuda_is_installed():
        raise ModelError(
            "This onnxruntime has no CUDA provider. Use --device cpu, or run `pip uninstall "
            "onnxruntime onnxruntime-gpu` and install convserve with the `cuda` extra."
        )
    onnxruntime.preload_dlls()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
