"""Runs a load test: the reference answers, the tester's processes, sweeps and the rate search."""

import asyncio
import contextlib
import math
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from convserve._transport import wire
from convserve._transport.route import DEFAULT_TARGET, Route, Tls
from convserve.arguments import DEFAULT_TIMEOUT
from convserve.bench.endpoint import Endpoint, Failure, Reply
from convserve.bench.generator import Share, generate
from convserve.bench.judging import AccuracyCheck
from convserve.bench.native import GrpcEndpoint, HttpEndpoint
from convserve.bench.oip import OipEndpoint
from convserve.bench.plan import ClosedLoop, Load, OpenLoop, Thresholds
from convserve.bench.report import Report
from convserve.bench.search import next_rate
from convserve.bench.summary import Setting, summarize
from convserve.bench.tally import Tally
from convserve.bench.workload import built_in_images, load_samples
from convserve.errors import ConvserveError
from convserve_proto.files.labelled import read_image_set

Protocol = Literal["grpc", "http", "oip-grpc", "oip-http"]
T = TypeVar("T")

_REFERENCE_SECONDS = 1
_MAX_REQUEST_BYTES = 512 * 2**20  # In total. A tensor is many times larger than its file.
_FATAL_STATUSES = ("NOT_FOUND", "UNAUTHENTICATED", "UNAVAILABLE", "UNIMPLEMENTED")
_PROBE = ClosedLoop(32)  # Measures the capacity, from which the rate search starts.


class Status(NamedTuple):
    load: Load
    seconds: float  # Negative during the warm-up.
    images: int
    errors: int


class Bench:
    """Runs load tests against one model.

    With more than one process, guard your script's main code with `if __name__ == "__main__"`, as
    for any use of multiprocessing.

    With `judge_all`, every labeled image is classified once before the load starts, so top-1
    accuracy covers all of them. Without it, top-1 covers only the images that a run sends.
    """

    def __init__(
        self,
        target: str | Endpoint = DEFAULT_TARGET,
        model: str | None = None,
        *,
        version: int | None = None,
        protocol: Protocol = "grpc",
        tls: Tls | bool | None = None,
        api_key: str | None = None,
        images: str | os.PathLike[str] | None = None,
        judge_all: bool = True,
        images_per_call: int = 1,
        pixels: int | None = None,
        duration: float = 10,
        warmup: float = 1,
        timeout: float = DEFAULT_TIMEOUT,
        processes: int = 1,
        on_status: Callable[[Status], None] = lambda status: None,
    ) -> None:
        if not all(value > 0 for value in (duration, timeout, processes, images_per_call)):
            raise ValueError("The duration, timeout, processes and images per call must be over 0.")
        if not warmup >= 0:
            raise ValueError("The warm-up must be 0 seconds or more.")
        self._images_per_call = images_per_call
        self._processes = processes
        self._duration = duration
        self._warmup = warmup
        self._timeout = timeout
        self._on_status = on_status
        self._target = str(target)
        self._protocol = protocol if isinstance(target, str) else type(target).__name__
        if isinstance(target, str):
            route = Route(target, tls, api_key)
            target = _wait_for(self._open_endpoint(route, protocol, model, version, pixels))
        self._endpoint = target

        image_set = read_image_set(Path(images)) if images else built_in_images()
        self._samples = load_samples(image_set, pixels)
        self._calls = self._encode_calls()
        self._reference = _wait_for(self._reference_answers())
        tagging = any(reply.tags is not None for reply in self._reference.values())
        self._accuracy = _wait_for(AccuracyCheck.of(image_set, self._endpoint, tagging, timeout))
        if judge_all:
            _wait_for(self._accuracy.classify_all(self._endpoint, pixels, timeout))

    def run(self, load: Load) -> Report:
        """Ctrl-C ends it early, with `interrupted` set in the report."""
        tally = Tally(self._duration, answers=dict(self._reference))
        started = datetime.now(UTC).isoformat(timespec="seconds")
        with self._generators(load) as pipes:
            origin = time.monotonic() + self._warmup
            seconds = self._duration
            finished: dict[Connection, Tally] = {}
            for pipe in pipes:
                pipe.send(origin)
            try:
                self._follow(pipes, finished, load, origin)
            except KeyboardInterrupt:
                seconds = min(max(time.monotonic() - origin, 0), math.nextafter(seconds, 0))
                for pipe in pipes:
                    with contextlib.suppress(OSError):  # It has finished already.
                        pipe.send("stop")
                self._follow(pipes, finished, load, origin)
        tally.merge(finished.values())
        setting = Setting(started, self._target, self._protocol)
        return summarize(
            tally, load, self._samples, self._accuracy, self._images_per_call, seconds, setting
        )

    def sweep(self, loads: Iterable[Load]) -> Iterator[Report]:
        """Runs each load in turn, and stops after a run that was interrupted."""
        for load in loads:
            yield (report := self.run(load))
            if report.interrupted:
                return

    def search(
        self, target: Thresholds, arrivals: Literal["poisson", "constant"] = "poisson"
    ) -> Iterator[Report]:
        """Yields the runs of a search for the highest rate that meets `target`."""
        yield (report := self.run(_PROBE))
        capacity = report.images_per_s / self._images_per_call
        trials: dict[float, bool] = {}
        while not report.interrupted and (rate := next_rate(capacity, trials)):
            yield (report := self.run(OpenLoop(rate, arrivals)))
            trials[rate] = not target.failures(report)

    async def _open_endpoint(
        self,
        route: Route,
        protocol: Protocol,
        model: str | None,
        version: int | None,
        pixels: int | None,
    ) -> Endpoint:
        if protocol not in (known := get_args(Protocol)):
            raise ValueError(f"The protocol must be one of {', '.join(known)}, not {protocol!r}.")
        if protocol == "grpc":
            endpoint = GrpcEndpoint(route, model, version, self._images_per_call > 1, pixels)
            return await endpoint.with_head(self._timeout)
        if not model:
            raise ValueError(f"The protocol {protocol} needs a model's name. Add --model.")
        if pixels:
            raise ValueError(f"--pixels works only with the protocol grpc, not {protocol}.")
        if protocol == "http":
            return await HttpEndpoint(route, model, version).with_head(self._timeout)
        over_http = protocol == "oip-http"
        return await OipEndpoint.discover(
            route, model, str(version or ""), over_http, self._timeout
        )

    def _encode_calls(self) -> list[tuple[list[int], bytes]]:
        """Encodes the requests in advance, so that encoding is not part of what is measured."""
        calls = []
        count = len(self._samples)
        size = 0
        for first in range(0, count, self._images_per_call):
            group = [(first + n) % count for n in range(self._images_per_call)]
            request = self._endpoint.encode([self._samples[n].data for n in group])
            calls.append((group, request))
            size += len(request)
            if size > _MAX_REQUEST_BYTES:
                break
        return calls

    async def _reference_answers(self) -> dict[int, Reply]:
        """Collects answers from the idle server, for as many images as the time allows."""
        answers: dict[int, Reply] = {}
        deadline = time.monotonic() + _REFERENCE_SECONDS
        async with self._endpoint.connect() as send:
            for group, request in self._calls:
                outcomes = await send(request, self._timeout)
                if not isinstance(outcomes, Failure):
                    pairs = zip(group, outcomes, strict=True)
                    answers |= {n: reply for n, reply in pairs if isinstance(reply, Reply)}
                elif outcomes.status in _FATAL_STATUSES:
                    raise wire.status_error(self._target, *outcomes)
                if time.monotonic() > deadline:
                    break
        return answers

    @contextlib.contextmanager
    def _generators(self, load: Load) -> Iterator[list[Connection]]:
        """Starts the load generators, and yields a pipe to each once all are connected."""
        shares = self._processes
        if isinstance(load, ClosedLoop):
            shares = min(shares, load.concurrency)
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
        with contextlib.ExitStack() as stack:
            pipes = []
            for number in range(shares):
                share = Share(
                    endpoint=self._endpoint,
                    calls=self._calls,
                    load=load,
                    number=number,
                    shares=shares,
                    warmup=self._warmup,
                    duration=self._duration,
                    timeout=self._timeout,
                )
                ours, theirs = spawn.Pipe()
                pipes.append(stack.enter_context(ours))
                if shares == 1:
                    threading.Thread(
                        target=generate, args=(share, theirs, False), daemon=True
                    ).start()
                else:
                    process = spawn.Process(
                        target=generate, args=(share, theirs, True), daemon=True
                    )
                    process.start()
                    stack.callback(process.join)
                    stack.callback(process.terminate)
                    theirs.close()
            try:
                for pipe in pipes:
                    pipe.recv()
                yield pipes
            except EOFError:
                raise ConvserveError("One of the tester's processes died.") from None

    def _follow(
        self, pipes: list[Connection], finished: dict[Connection, Tally], load: Load, origin: float
    ) -> None:
        counts = {}
        while running := [pipe for pipe in pipes if pipe not in finished]:
            for pipe in wait(running):
                assert isinstance(pipe, Connection)
                if isinstance(message := pipe.recv(), Tally):
                    finished[pipe] = message
                    continue
                counts[pipe] = message
                images, errors = map(sum, zip(*counts.values(), strict=True))
                self._on_status(Status(load, time.monotonic() - origin, images, errors))


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Runs the work in a new thread, as the caller's may have a loop running. Ctrl-C cancels it."""
    with contextlib.closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(work)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
