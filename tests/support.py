"""Helpers for tests: real servers, and pictures whose class is known."""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from convserve_models import runtime
from convserve_models.export import export_bundle
from convserve_models.export.source import Classifier
from convserve_models.manifest import Preprocessing, Source
from convserve_models.progress import Progress

ROOT = Path(__file__).parent.parent
CAT, SEVEN = ROOT / "examples/cat.png", ROOT / "examples/seven.png"
CONVSERVE = [sys.executable, "-m", "convserve"]

SHADES = 64
SHADE_RECIPE = Preprocessing(
    height=16,
    width=16,
    channels=3,
    fit="squash",
    interpolation="bilinear",
    mean=(0.0, 0.0, 0.0),
    std=(1.0, 1.0, 1.0),
)


def convserve(*arguments, env=None, **options):
    return subprocess.run(
        [*CONVSERVE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | (env or {}),
        **options,
    )


def assert_refused(process, *fragments):
    assert process.returncode != 0
    assert "Traceback" not in process.stderr
    for fragment in fragments:
        assert fragment in process.stderr


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    target: str = ""

    @property
    def log(self):
        return self.log_file.read_text()


@contextlib.contextmanager
def serving(*arguments, env=None, prelude=""):
    """`convserve serve` on a free loopback port, once it is ready. `prelude` runs in it first."""
    command = [sys.executable, "-c", f"{prelude}\nimport convserve.cli; convserve.cli.main()"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "serve", *map(str, arguments)],
            stderr=log,
            env=os.environ | {"CONVSERVE_PORT": "0", "CONVSERVE_DEVICE": "cpu"} | (env or {}),
        )
        server = Server(process, Path(log.name))
        try:
            deadline = time.monotonic() + 300
            while not (ready := re.search(r"Ready on (\S+) ", server.log)):
                assert process.poll() is None, server.log
                assert time.monotonic() < deadline, server.log
                time.sleep(0.02)
            server.target = ready[1]
            yield server
        finally:
            process.terminate()
            process.wait(60)
        assert prelude or "Traceback" not in server.log, server.log


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, format, **options)
    return file.getvalue()


def shade(index, size=(24, 20)):
    """A picture that the shade network puts in class `index`."""
    return encode(Image.new("RGB", size, (4 * index + 2, 0, 0)))


def shade_network():
    """Its class is the mean of the red channel, in 64 steps."""
    red, classes = torch.nn.Conv2d(3, 4, 1, bias=False), torch.nn.Linear(4, SHADES)
    centres = torch.arange(SHADES) + 0.5
    with torch.no_grad():
        red.weight.zero_()[0, 0] = 255 / 4
        classes.weight.zero_()[:, 0] = 2 * centres  # -(x - c)**2, less the x**2 common to all.
        classes.bias.copy_(-(centres**2))
    pool = torch.nn.AdaptiveAvgPool2d(1)
    return torch.nn.Sequential(red, torch.nn.ReLU(), pool, torch.nn.Flatten(), classes)


def export_network(network, out, *, classes=SHADES, recipe=SHADE_RECIPE, name="shades", **options):
    source = Source(architecture="test", weights="test", weights_sha256="", licence="none")
    classifier = Classifier(network, recipe, [f"shade {n}" for n in range(classes)], source)
    return export_bundle(classifier, out, options.pop("progress", Progress()), name=name, **options)


def top1(results):
    return [result.predictions[0].index for result in results]


def has_cuda_provider():
    return "CUDAExecutionProvider" in runtime.onnxruntime.get_available_providers()
