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
from PIL import Image

from convserve_models import runtime

ROOT = Path(__file__).parent.parent
CAT, SEVEN = ROOT / "examples/cat.png", ROOT / "examples/seven.png"
CONVSERVE = [sys.executable, "-m", "convserve"]
SERVER_ENV = {"CONVSERVE_PORT": "0", "CONVSERVE_HTTP_PORT": "0", "CONVSERVE_DEVICE": "cpu"}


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
    url: str = ""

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
            env=os.environ | SERVER_ENV | (env or {}),
        )
        server = Server(process, Path(log.name))
        try:
            deadline = time.monotonic() + 300
            while not (ready := re.search(r'Ready on (\S+) .* and on ([^\s"]+)', server.log)):
                assert process.poll() is None, server.log
                assert time.monotonic() < deadline, server.log
                time.sleep(0.02)
            server.target, server.url = ready.groups()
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


def top1(results):
    return [result.predictions[0].index for result in results]


def has_cuda_provider():
    return "CUDAExecutionProvider" in runtime.onnxruntime.get_available_providers()
