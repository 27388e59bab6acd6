"""Measuring in turns. A shared host changes its speed from second to second, so they are short."""

import itertools
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from convserve import Client, LocalModel
from convserve.bench import Bench, ClosedLoop
from convserve_proto.files.images import find_images

Measure = Callable[[], float]  # Images a second.


def in_turns(contenders: Mapping[str, Measure], rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in reversed(rates) if turn % 2 else rates:
            rates[name].append(round(contenders[name](), 2))
    return rates


def closed_loop(bench: Bench, load: ClosedLoop) -> float:
    """With one call in flight, it is 1 / p50."""
    report = bench.run(load)
    if report.interrupted:
        raise KeyboardInterrupt
    # A server that is quick because it is wrong must not count.
    if report.errors or (report.top1 is not None and report.top1 < 0.5):
        raise RuntimeError(f"Top-1 is {report.top1}, with errors {report.error_examples}")
    if load.concurrency == 1:
        return 1000 / report.latency_ms["p50"]
    # Little's law. Counting answers is coarse when they are few and come in batches.
    return load.concurrency * 1000 / sum(report.stages_ms.values())


def classify_many(classifier: Client | LocalModel, images: Path, seconds: float) -> float:
    files = itertools.cycle([Path(file).read_bytes() for file in find_images(images)])
    started = time.perf_counter()
    feed = itertools.takewhile(lambda _: time.perf_counter() < started + seconds, files)
    return sum(1 for _ in classifier.classify_many(feed)) / (time.perf_counter() - started)
