"""One process's share of a run: sending the calls, and timing them."""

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
_NOT_SENT = Failure("NOT_SENT", f"The tester already had {_MAX_UNANSWERED:,} calls unanswered.")


@dataclass(frozen=True, kw_only=True)
class Share:
    endpoint: Endpoint
    calls: Sequence[tuple[Sequence[int], bytes]]  # The samples in each request, and its bytes.
    load: Load  # Of all shares together.
    number: int
    shares: int
    warmup: float
    duration: float
    timeout: float


def generate(share: Share, pipe: Connection, in_own_process: bool) -> None:
    """Sends None when ready, and takes the time at which measuring starts. Then it sends counts
    of answers and errors, and last its Tally. Anything more that it receives stops it early.
    """
    if in_own_process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C comes by way of the pipe.
    # select() wakes to the microsecond. epoll rounds up to the millisecond, which would be added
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
        self._share, self._send, self._origin = share, send, origin
        self._tally = Tally(share.duration)
        first = len(share.calls) * share.number // share.shares
        self._calls = itertools.islice(itertools.cycle(share.calls), first, None)

    def _now(self) -> float:
        return time.monotonic() - self._origin  # The clock is shared by a machine's processes.

    async def until_done(self, pipe: Connection) -> Tally:
        load, tally = self._share.load, self._tally
        started, cpu_before = self._now(), time.process_time()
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
        share, unanswered = self._share, set[asyncio.Task[bool]]()
        chance, gap = random.Random(share.number), share.shares / load.rate
        due = -share.warmup + share.number / load.rate - (gap if load.arrivals == "constant" else 0)
        async with asyncio.TaskGroup() as calls:
            while True:
                due += gap if load.arrivals == "constant" else chance.expovariate(1 / gap)
                await asyncio.sleep(min(due, share.duration) - self._now())
                if due >= share.duration:
                    break
                if self._now() > share.duration + _CATCH_UP_SECONDS:
                    calls_left = math.ceil((share.duration - max(due, 0)) / gap)
                    self._tally.errors[_NOT_SENT.status] += calls_left * len(share.calls[0][0])
                    self._tally.examples[_NOT_SENT.status] = "The tester could not keep up."
                    for task in unanswered:  # Their latency would be the tester's own.
                        task.cancel()
                    break
                if len(unanswered) < _MAX_UNANSWERED:
                    unanswered.add(task := calls.create_task(self._call(due)))
                    task.add_done_callback(unanswered.discard)
                else:
                    self._tally.record(next(self._calls)[0], _NOT_SENT, due, due, math.inf)

    async def _call(self, due: float) -> bool:
        """Latency runs from `due`, so neither a stalled server nor a late tester can hide any."""
        samples, request = next(self._calls)
        sent = self._now()
        try:
            outcomes = await self._send(request, self._share.timeout)
        except asyncio.CancelledError:
            self._tally.abandoned_waits.append(self._now() - due)
            raise
        self._tally.record(samples, outcomes, due, sent, self._now())
        return not isinstance(outcomes, Failure)
