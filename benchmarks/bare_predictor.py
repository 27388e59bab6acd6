"""The baseline for the interfaces: the Predictor in a process for each core, with no server."""

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

from convserve.bench.workload import load_samples
from convserve_models.bundle import Bundle
from convserve_models.inference.cores import usable_cores
from convserve_models.inference.devices import Devices
from convserve_proto.files.labelled import read_image_set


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
    predictor = Devices("cpu", precision, cores=1).open(Bundle.open(folder))
    files = itertools.cycle(sample.data for sample in load_samples(read_image_set(images)))

    def step() -> None:
        predictor.predict([next(files) for _ in range(batch)], [5] * batch)

    step()
    start.wait(120)
    started, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        done += batch
    return done / elapsed
