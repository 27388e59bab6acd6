"""The server under overload, swaps, restarts and bad input: `make soak DATA=DIR`.

It prints a line for each finding, and exits with 1 if any misses its bar.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import math
import os
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

import inputs
import servers
import soak_callers
from convserve import AsyncClient, Client, ConvserveError, InvalidImageError, Result
from convserve._transport.route import Route
from convserve.bench import Bench, ClosedLoop, OpenLoop
from convserve.bench.workload import built_in_images, load_samples
from convserve_proto.files.labelled import read_image_set
from trials import Findings, outcome_of, repeating
from turns import in_turns

ROUNDS, MIXED_REQUESTS, WARM_UP_REQUESTS = 20, 200_000, 20_000


@contextlib.contextmanager
def on_cores(cores: list[int]) -> Iterator[None]:
    """For this thread, and for the threads and processes that it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def overload(data: Path, work: Path) -> Findings:
    """The callers have a core of their own, as they would have machines."""
    *servers_cores, last = sorted(os.sched_getaffinity(0))
    return _overload(data, servers_cores, [last])


def overload_on_shared_cores(data: Path, work: Path) -> Findings:
    """Sending five times as much then takes the server's time too."""
    cores = sorted(os.sched_getaffinity(0))
    return _overload(data, cores, cores)


def _overload(data: Path, servers_cores: list[int], callers_cores: list[int]) -> Findings:
    with (
        on_cores(servers_cores),
        servers.convserve("resnet50", "fast") as server,
        on_cores(callers_cores),
    ):
        photos = {"images": data / "photos", "judge_all": False, "warmup": 1, "timeout": 1}
        turn, full = Bench(server.target, duration=2, **photos), ClosedLoop(4 * len(servers_cores))
        overloading = OpenLoop(5 * statistics.fmean(turn.run(full).images_per_s for _ in range(5)))
        rates = in_turns(
            {
                "peak": lambda: turn.run(full).images_per_s,
                "overloaded": lambda: turn.run(overloading).images_per_s,
            },
            ROUNDS,
        )
        peak, overloaded = map(statistics.fmean, rates.values())
        (channel,) = Route(server.target).channels(grpc)
        check = health_pb2_grpc.HealthStub(channel).Check

        def probe() -> tuple[float, float]:
            started = time.perf_counter()
            assert check(health_pb2.HealthCheckRequest()).status == 1
            return (time.perf_counter() - started) * 1000, server.megabytes()

        bench = Bench(server.target, duration=60, **photos)
        with repeating(probe, pause=0.1) as probes:
            report = bench.run(overloading)
    slowest = max(ms for ms, _ in probes)
    early, late = (max(mb for _, mb in part) for part in (probes[100:200], probes[-100:]))
    yield (
        overloaded >= 0.9 * peak,
        f"{overloaded:.1f} answers a second out of {overloading.rate:.0f} calls, in turns with a "
        f"peak of {peak:.1f} ({overloaded / peak:.1%}); then {report.images_per_s:.1f} for 60 s, "
        f"with errors {report.errors_by_status}",
    )
    yield slowest <= 200, f"the slowest of {len(probes)} health checks took {slowest:.0f} ms"
    yield late < 1.05 * early, f"{early:.0f} MB early in the overload, and {late:.0f} MB at its end"


def swaps(data: Path, work: Path) -> Findings:
    photo, sizes = load_samples(built_in_images())[0].data, []
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "resnet50")
        shutil.copytree(inputs.bundle("resnet50"), model / "1")
        with (
            servers.convserve(scratch, "fast") as server,
            Client(server.target, retries=0) as client,
            repeating(lambda: outcome_of(client, photo), threads=8) as outcomes,
        ):
            for version in range(2, ROUNDS + 2):
                shutil.copytree(inputs.bundle("resnet50"), model / str(version))
                shutil.rmtree(model / str(version - 1))
                while [each.version for each in client.list_models()] != [version]:
                    time.sleep(0.1)
                time.sleep(1.5)
                sizes.append(server.megabytes())
    versions = {outcome.version for outcome in outcomes if isinstance(outcome, Result)}
    failed = sum(not isinstance(outcome, Result) for outcome in outcomes)
    yield (
        not failed and len(versions) == ROUNDS + 1,
        f"{failed} of {len(outcomes):,} requests failed over {len(versions) - 1} swaps",
    )
    yield sizes[-1] < 1.2 * sizes[0], f"{sizes[0]:.0f} MB after one swap, {sizes[-1]:.0f} after all"


def sigterms(data: Path, work: Path) -> Findings:
    photo, chance, total = load_samples(built_in_images())[0].data, random.Random(0), Counter[str]()

    def streamed(client: Client) -> int:
        answers = 0
        with contextlib.suppress(ConvserveError):
            for _ in client.classify_many(itertools.repeat(photo)):
                answers += 1
        return answers

    for _ in range(ROUNDS):
        with (
            servers.convserve("resnet50", "fast", "cpu", "--drain-timeout=4") as server,
            Client(server.target, retries=0) as client,
        ):
            with (
                repeating(lambda c=client: outcome_of(c, photo), threads=16, pause=0.01) as calls,
                repeating(lambda c=client: streamed(c), pause=0.01) as streams,
            ):
                time.sleep(chance.uniform(0.5, 1.5))
                server.process.terminate()
                total["unclean"] += server.process.wait(60) != 0
            server.log.seek(0)
            total["unclean"] += b"Traceback" in (log := server.log.read())
            total["admitted"] += int(re.findall(rb"admitted: (\d+)", log)[0])
            total["answered"] += sum(streams) + sum(isinstance(each, Result) for each in calls)
    yield (
        total["answered"] == total["admitted"] and not total["unclean"],
        f"{total['answered']:,} of {total['admitted']:,} admitted images answered over {ROUNDS} "
        f"SIGTERMs; {total['unclean']} unclean exits",
    )


def mixed(data: Path, work: Path) -> Findings:
    """Each digit's runners-up and their probabilities are its signature."""
    digits = [
        sample.data for sample in load_samples(read_image_set(inputs.images("digits", data, work)))
    ]
    chance, counts, numbers = random.Random(0), Counter[str](), iter(range(MIXED_REQUESTS))

    def judge(n: int, result: Result) -> None:
        found = zip(result.predictions, signatures[n].predictions, strict=False)
        same = all(math.isclose(a.probability, b.probability, rel_tol=0.02) for a, b in found)
        counts["right" if same else "wrong"] += 1

    async def one(client: AsyncClient) -> None:
        n, kind = chance.randrange(len(digits)), chance.random()
        if kind < 0.1:
            with contextlib.suppress(InvalidImageError):
                await client.classify(digits[n][: chance.randrange(60)])
                counts["wrong"] += 1
            counts["corrupt"] += 1
        elif kind < 0.11:
            async with contextlib.aclosing(client.classify_many([digits[n]] * 20)) as stream:
                judge(n, await anext(stream))
            counts["cancelled streams"] += 1
        else:
            try:
                async with asyncio.timeout(chance.uniform(0, 0.02) if kind < 0.25 else None):
                    judge(n, await client.classify(digits[n], top_k=chance.randint(2, 5)))
            except TimeoutError:
                counts["cancelled"] += 1

    async def caller(client: AsyncClient) -> None:
        for number in numbers:
            if number % 2000 == 0 and number >= WARM_UP_REQUESTS:
                sizes.append(server.megabytes())
            try:
                await one(client)
            except ConvserveError:
                counts["failed"] += 1

    async def run() -> None:
        async with AsyncClient(server.target, retries=0) as client:
            await asyncio.gather(*(caller(client) for _ in range(32)))

    with servers.convserve("lenet5", "fp32") as server, Client(server.target) as reference:
        signatures, sizes = [reference.classify(digit) for digit in digits], list[float]()
        asyncio.run(run())
    yield not counts["wrong"] + counts["failed"], f"{MIXED_REQUESTS:,} requests: {dict(counts)}"
    growth = max(sizes) / sizes[0] - 1
    yield growth < 0.05, f"{sizes[0]:.0f} MB after the warm-up, and at most {growth:.1%} more"


def flood(data: Path, work: Path) -> Findings:
    grain = np.random.default_rng(0).integers(0, 46, (6144, 8160, 1), np.uint8)
    cat = Image.open(io.BytesIO(load_samples(built_in_images())[0].data)).resize((8160, 6144))
    Image.fromarray(np.asarray(cat) // 4 * 3 + grain).save(file := io.BytesIO(), "JPEG", quality=96)
    photo = file.getvalue()
    with (
        servers.convserve("resnet50", "fast") as server,
        Client(server.target) as client,
        repeating(server.megabytes, pause=0.02) as sizes,
        ThreadPoolExecutor(100) as pool,
    ):
        outcomes = Counter(
            type(o).__name__ for o in pool.map(outcome_of, [client] * 100, [photo] * 100)
        )
    yield (
        max(sizes) - sizes[0] < soak_callers.BOUND_MB
        and set(outcomes) <= {"Result", "OverloadedError"},
        f"100 photos of 50 MP and {len(photo) / 1e6:.0f} MB at once: at most {max(sizes):,.0f} MB; "
        f"{dict(outcomes)}",
    )


def main() -> None:
    every = overload, overload_on_shared_cores, swaps, sigterms, mixed, flood, *soak_callers.TRIALS
    trials = {trial.__name__: trial for trial in every}
    usual = [name for name, trial in trials.items() if trial is not overload_on_shared_cores]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with photos/ and mnist/")
    parser.add_argument("--only", nargs="+", choices=trials, default=usual)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options, missed = parser.parse_args(), False
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        for met, finding in trials[name](options.data, options.work):
            print(f"{'met   ' if met else 'MISSED'} {name}: {finding}", flush=True)
            missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
