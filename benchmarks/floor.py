"""The floor: decoding and onnxruntime alone, in a process for each core, with no server."""

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np

from convserve.bench.workload import load_samples
from convserve_models.bundle import Bundle
from convserve_models.cores import usable_cores
from convserve_models.imaging import prepare


def images_per_s(folder: Path, precision: str, images: Path, batch: int, seconds: float) -> float:
    cores, spawn = usable_cores(), multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(cores, spawn) as pool:
        start = manager.Barrier(cores)
        loops = [
            pool.submit(_loop, folder, precision, images, batch, seconds, start)
            for _ in range(cores)
        ]
        return sum(loop.result() for loop in loops)


def _loop(
    folder: Path, precision: str, images: Path, batch: int, seconds: float, start: Barrier
) -> float:
    bundle = Bundle.open(folder)
    session, recipe = bundle.session(precision, threads=1), bundle.manifest.preprocessing
    files = itertools.cycle(sample.data for sample in load_samples(images))

    def step() -> None:
        session.run(np.stack([prepare(next(files), recipe) for _ in range(batch)]))

    step()
    start.wait(120)
    started, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        done += batch
    return done / elapsed
