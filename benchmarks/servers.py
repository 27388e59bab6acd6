"""Starting and stopping the servers under test, all on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, ParamSpec, TypeVar

import psutil

from convserve import Client, UnavailableError

P, T = ParamSpec("P"), TypeVar("T")
PEERS = Path(__file__).with_name("peers")


class Server(NamedTuple):
    port: int
    process: psutil.Popen
    started: float  # By time.perf_counter.
    log: IO[bytes]
    http_port: int = 0

    @property
    def target(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def http_target(self) -> str:
        return f"127.0.0.1:{self.http_port}"

    def when_ready(self, call: Callable[P, T], *args: P.args, **options: P.kwargs) -> T:
        """Makes the call again and again while the server is starting."""
        while True:
            try:
                return call(*args, **options)
            except UnavailableError:
                if self.process.poll() is not None or time.perf_counter() > self.started + 600:
                    raise
                time.sleep(0.05)

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6


class PeerSettings(NamedTuple):
    workers: int
    threads: int
    batch: int
    provider: str = "CPUExecutionProvider"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _running(command: Sequence[str | Path], port: int, **env: str) -> Iterator[Server]:
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = psutil.Popen(command, env=os.environ | env, stdout=log, stderr=subprocess.STDOUT)
        try:
            yield Server(port, process, started, log)
        except Exception:
            log.seek(0)
            sys.stderr.buffer.write(log.read()[-4000:])
            raise
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                process.terminate()
                for survivor in psutil.wait_procs(family, timeout=10)[1]:
                    survivor.kill()


@contextlib.contextmanager
def convserve(
    model: str | Path, precision: str, device: str = "cpu", *more: str
) -> Iterator[Server]:
    """With no setting but the precision. It is ready when this yields."""
    port, http_port = _free_port(), _free_port()
    options = [f"--precision={precision}", f"--device={device}", *more]
    options += [f"--port={port}", f"--http-port={http_port}"]
    with _running([sys.executable, "-m", "convserve", "serve", model, *options], port) as server:
        with Client(server.target, retries=0) as client:
            server.when_ready(client.list_models)
        yield server._replace(http_port=http_port)


@contextlib.contextmanager
def peer(name: str, python: Path, graph: Path, settings: PeerSettings) -> Iterator[Server]:
    """It may still be loading when this yields."""
    port = _free_port()
    description = json.dumps({"graph": str(graph.resolve()), "port": port, **settings._asdict()})
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, PEERS / f"serve_{name}.py", *([scratch] if name == "triton" else [])]
        quiet = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
        with _running(command, port, PEER=description, **quiet) as server:
            yield server
