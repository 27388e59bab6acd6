"""Sends and times one process's share of the calls in a run."""

import asyncio
import itertools
import math
import random
import selectors
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

from convserve.bench.endpoint import Endpoint, Failure, Send
from convserve.bench.plan import ClosedLoop, Load, OpenLoop
from convserve.bench.tally import Tally

_PROGRESS_SECONDS = 0.2
_PAUSE_AFTER_FAILURE = 0.01  # A closed loop would spin against a server that is down.
_CATCH_UP_SECONDS = 0.25
_MAX_UNANSWERED = 20_000
_NOT_SENT = Failure("NOT_SENT", f"{_MAX_UNANSWERED:,} calls were already waiting for an answer.")


@dataclass(frozen=True, kw_only=True)
class Share:
    endpoint: Endpoint
    calls: Sequence[tuple[Sequence[int], bytes]]  # Each request's sample numbers and its bytes.
    load: Load  # The total over all shares.
    number: int
    shares: int
    warmup: float
    duration: float
    timeout: float


def generate(share: Share, pipe: Connection, in_own_process: bool) -> None:
    """Runs the share, and reports through the pipe.

    It sends None once it is connected, and receives the time at which measuring starts. It then
    sends running counts of answers and errors, and finally its Tally. Any further message that it
    receives stops it early.
    """
    if in_own_process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent relays Ctrl-C through the pipe.
    # select() has microsecond timeouts. epoll rounds up to the millisecond, which would be added
    # to an open loop's latency.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    with pipe, asyncio.Runner(loop_factory=lambda: loop) as runner:
        pipe.send(runner.run(_connect_and_run(share, pipe)))


async def _connect_and_run(share: Share, pipe: Connection) -> Tally:
    async with share.endpoint.connect() as send:
        await send(share.calls[0][1], share.timeout)  # So that connecting is not measured.
        pipe.send(None)
        return await _Run(share, send, pipe.recv()).until_done(pipe)


class _Run:
    def __init__(self, share: Share, send: Send, origin: float) -> None:
        self._share = share
        self._send = send
        self._origin = origin
        self._tally = Tally(share.duration)
        first = len(share.calls) * share.number // share.shares
        self._calls = itertools.islice(itertools.cycle(share.calls), first, None)

    def _now(self) -> float:
        return time.monotonic() - self._origin  # The clock is shared by a machine's processes.

    async def until_done(self, pipe: Connection) -> Tally:
        load, tally = self._share.load, self._tally
        started = self._now()
        cpu_before = time.process_time()
        loop = self._closed_loop(load) if isinstance(load, ClosedLoop) else self._open_loop(load)
        work = asyncio.create_task(loop)
        while not work.done():
            await asyncio.wait([work], timeout=_PROGRESS_SECONDS)
            pipe.send((tally.images, tally.errors.total()))
            if pipe.poll():
                work.cancel()
        if not work.cancelled():
            work.result()
        sending = max(min(self._now(), self._share.duration) - started, _PROGRESS_SECONDS)
        tally.cores_used.append((time.process_time() - cpu_before) / sending)
        return tally

    async def _closed_loop(self, load: ClosedLoop) -> None:
        async def caller() -> None:
            while (now := self._now()) < self._share.duration:
                if not await self._call(due=now):
                    await asyncio.sleep(_PAUSE_AFTER_FAILURE)

        async with asyncio.TaskGroup() as callers:
            for _ in range(self._share.number, load.concurrency, self._share.shares):
                callers.create_task(caller())

    async def _open_loop(self, load: OpenLoop) -> None:
        share = self._share
        unanswered = set[asyncio.Task[bool]]()
        rng = random.Random(share.number)
        gap = share.shares / load.rate  # The mean time between this share's calls.
        due = -share.warmup + share.number / load.rate - (gap if load.arrivals == "constant" else 0)
        async with asyncio.TaskGroup() as calls:
            while True:
                due += gap if load.arrivals == "constant" else rng.expovariate(1 / gap)
                await asyncio.sleep(min(due, share.duration) - self._now())
                if due >= share.duration:
                    break
                if self._now() > share.duration + _CATCH_UP_SECONDS:
                    calls_left = math.ceil((share.duration - max(due, 0)) / gap)
                    self._tally.errors[_NOT_SENT.status] += calls_left * len(share.calls[0][0])
                    self._tally.examples[_NOT_SENT.status] = "The tester could not keep up."
                    for task in unanswered:  # Their latency would measure the tester.
                        task.cancel()
                    break
                if len(unanswered) < _MAX_UNANSWERED:
                    unanswered.add(task := calls.create_task(self._call(due)))
                    task.add_done_callback(unanswered.discard)
                else:
                    self._tally.record(next(self._calls)[0], _NOT_SENT, due, due, math.inf)

    async def _call(self, due: float) -> bool:
        """Latency is measured from `due`, so it includes any delay in sending the call."""
        samples, request = next(self._calls)
        sent = self._now()
        try:
            outcomes = await self._send(request, self._share.timeout)
        except asyncio.CancelledError:
            self._tally.abandoned_waits.append(self._now() - due)
            raise
        self._tally.record(samples, outcomes, due, sent, self._now())
        return not isinstance(outcomes, Failure)
