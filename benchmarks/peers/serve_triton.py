"""Triton's own server binary, from the nvidia-pytriton wheel, which has only the Python backend.

Run with an empty folder, it lays out a model repository there and becomes tritonserver. Triton
then imports this same file as the model.
"""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
from pipeline import SETTINGS, Pipeline


class TritonPythonModel:
    def initialize(self, _: dict) -> None:
        self._pipeline = Pipeline()

    def execute(self, requests: list) -> list:
        import triton_python_backend_utils as triton

        files = [request.inputs()[0].as_numpy()[0, 0] for request in requests]
        return [
            triton.InferenceResponse(
                [
                    triton.Tensor("classes", classes[np.newaxis]),
                    triton.Tensor("scores", scores[np.newaxis]),
                ]
            )
            for classes, scores in zip(*self._pipeline(files), strict=True)
        ]


def launch(folder: Path) -> None:
    site = Path(importlib.metadata.distribution("nvidia-pytriton").locate_file(""))
    triton = site / "pytriton/tritonserver"
    backend = shutil.copytree(triton / "backends/python", folder / "backends/python")
    stub = f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub"
    shutil.copy(triton / stub, backend)

    (version := folder / "models/classifier/1").mkdir(parents=True)
    shutil.copy(__file__, version / "model.py")
    shutil.copy(Path(__file__).with_name("pipeline.py"), version)
    lines = [
        f'backend: "python" max_batch_size: {SETTINGS["batch"]}',
        'input { name: "image" data_type: TYPE_STRING dims: 1 }',
        'output { name: "classes" data_type: TYPE_INT32 dims: 5 }',
        'output { name: "scores" data_type: TYPE_FP32 dims: 5 }',
        f"instance_group {{ kind: KIND_CPU count: {SETTINGS['workers']} }}",
        "dynamic_batching { max_queue_delay_microseconds: 1000 }" * (SETTINGS["batch"] > 1),
    ]
    version.with_name("config.pbtxt").write_text("\n".join(lines))

    os.environ["LD_LIBRARY_PATH"] = (
        f"{site}/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}"
    )
    os.environ["PATH"] = f"{sys.prefix}/bin:{os.environ['PATH']}"
    options = {
        "model-repository": folder / "models",
        "backend-directory": folder / "backends",
        "grpc-address": "127.0.0.1",
        "grpc-port": SETTINGS["port"],
        "allow-http": "false",
        "allow-metrics": "false",
    }
    binary = triton / "bin/tritonserver"
    os.execv(
        binary,
        [binary, "--disable-auto-complete-config", *(f"--{k}={v}" for k, v in options.items())],
    )


if __name__ == "__main__":
    launch(Path(sys.argv[1]))
