"""What a rival's users write by hand: Pillow, then onnxruntime or OpenVINO, then the top 5.

It runs in the rivals' environment, where convserve is not installed. Settings come as JSON in
$PEER, since both rivals start their workers as new processes.
"""

import io
import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

SETTINGS = json.loads(os.environ["PEER"])


def _onnxruntime(graph: Path) -> Callable[[np.ndarray], np.ndarray]:
    import onnxruntime

    if SETTINGS["provider"] == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = SETTINGS["threads"]
    session = onnxruntime.InferenceSession(graph, options, [SETTINGS["provider"]])
    assert session.get_providers()[0] == SETTINGS["provider"]
    return lambda batch: session.run(None, {"input": batch})[0]


def _openvino(graph: Path) -> Callable[[np.ndarray], np.ndarray]:
    """As by default, it runs float layers in bfloat16 on a CPU that has that."""
    import openvino

    # Pinning would put every worker on the same core.
    options = {"INFERENCE_NUM_THREADS": SETTINGS["threads"], "ENABLE_CPU_PINNING": False}
    network = openvino.Core().compile_model(graph, "CPU", options | {"NUM_STREAMS": 1})
    return lambda batch: network(batch)[0]


class Pipeline:
    def __init__(self) -> None:
        graph = Path(SETTINGS["graph"])
        self._recipe = json.loads(graph.with_name("manifest.json").read_text())["preprocessing"]
        mean, std = (np.float32(self._recipe[key])[:, None, None] for key in ("mean", "std"))
        self._gain, self._offset = 1 / (255 * std), -mean / std
        self._run = (_openvino if SETTINGS["provider"] == "OpenVINO" else _onnxruntime)(graph)

    def __call__(self, files: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """Classes and probabilities, five for each file."""
        batch = np.array([self._planes(Image.open(io.BytesIO(data))) for data in files], np.float32)
        logits = self._run(batch * self._gain + self._offset)
        best = np.argsort(-logits)[:, :5]
        weights = np.exp(logits - logits.max(1, keepdims=True))
        probabilities = np.take_along_axis(weights, best, 1) / weights.sum(1, keepdims=True)
        return best.astype(np.int32), probabilities

    def _planes(self, image: Image.Image) -> np.ndarray:
        recipe, side = self._recipe, self._recipe["width"]
        if recipe["fit"] == "digit":  # The rivals are spared finding the digit: they only pad it.
            return np.asarray(image.convert("L").crop((-2, -2, 30, 30)))[None]
        size = [recipe["shorter_side"] * length // min(image.size) for length in image.size]
        left, top = (round((length - side) / 2) for length in size)
        resized = image.convert("RGB").resize(
            size, Image.Resampling[recipe["interpolation"].upper()]
        )
        return np.asarray(resized.crop((left, top, left + side, top + side))).transpose(2, 0, 1)
