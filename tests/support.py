"""Helpers for tests: real servers, and pictures whose class is known."""

import asyncio
import contextlib
import io
import itertools
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import grpc
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from convserve import AsyncClient
from convserve_models.bundle import Bundle
from convserve_models.inference import session
from convserve_models.inference.devices import Devices
from convserve_models.progress import Progress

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

    @property
    def port(self):
        return self.target.rpartition(":")[2]

    @property
    def http_target(self):
        return self.url.rpartition("/")[2]

    @property
    def http_address(self):
        return "127.0.0.1", int(self.url.rpartition(":")[2])

    def channel(self):
        return grpc.insecure_channel(self.target, [("grpc.enable_http_proxy", 0)])

    def http(self, path, body=None, headers=None, tls=None):
        """The status and the body, parsed if it is JSON."""
        opener = build_opener(ProxyHandler({}), HTTPSHandler(context=tls))
        try:
            response = opener.open(Request(self.url + path, body, headers or {}), timeout=60)
        except HTTPError as error:
            response = error
        with response:
            as_json = response.headers.get_content_type() == "application/json"
            return response.status, json.load(response) if as_json else response.read()

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http("/metrics")[1].decode())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(*command, env=None):
    with subprocess.Popen(command, env=os.environ | (env or {})) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def under_load(call, threads=4):
    """Makes `call(n)` over and over. Yields the list of results, and raises any failure."""
    results, stop, numbers = [], threading.Event(), itertools.count()

    def work():
        while not stop.is_set():
            results.append(call(next(numbers)))

    with ThreadPoolExecutor(threads) as pool:
        workers = [pool.submit(work) for _ in range(threads)]
        try:
            yield results
        finally:
            stop.set()
    for worker in workers:
        worker.result()


@contextlib.contextmanager
def serving(*arguments, env=None, **changes):
    """`convserve serve` on a free loopback port, once it is ready. faulty_server has `changes`."""
    faulty = [sys.executable, ROOT / "tests/faulty_server.py", json.dumps(changes)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*(faulty if changes else [*CONVSERVE, "serve"]), *map(str, arguments)],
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
        assert changes.get("fault", "Gated") != "Gated" or "Traceback" not in server.log, server.log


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


def logits_of(bundle, precision="fp32"):
    """A function from a batch of pixels to the bundle's logits."""
    predictor = Devices("cpu", precision, cores=1).open(Bundle.open(bundle))
    return lambda pixels: predictor.run(pixels)["logits"]


def has_cuda_provider():
    return "CUDAExecutionProvider" in session.onnxruntime.get_available_providers()


class Blocking:
    """Drives an AsyncClient from plain code, so that both clients pass the same tests."""

    def __init__(self, *args, **options):
        self.runner, self.client = asyncio.Runner(), AsyncClient(*args, **options)

    def __getattr__(self, name):
        return lambda *args, **options: self.runner.run(
            getattr(self.client, name)(*args, **options)
        )

    def classify_many(self, *args, **options):
        results = self.client.classify_many(*args, **options)

        async def step():
            return await anext(results, None)

        return iter(lambda: self.runner.run(step()), None)

    def close(self):
        self.runner.run(self.client.close())
        self.runner.close()


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    small = encode(Image.new("RGB", (1, 1)))
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


class Recorded(Progress):
    text = ""

    def say(self, message):
        self.text += message + "\n"
