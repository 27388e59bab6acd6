"""Every GPU check and benchmark: `python benchmarks/gpu.py DATA`.

Install the `cuda` and `export` extras, and pytest, hypothesis, psutil, timm and mosec.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import inputs
import servers
from convserve.bench import Bench, ClosedLoop, Report, Thresholds, highest_passing, text
from convserve_models.inference.cores import usable_cores
from mosec_endpoint import MosecEndpoint

CORES = usable_cores()
MLPERF_BOUND = Thresholds(max_latency_ms={"p99": 15})


def show(model: str, work: str, report: Report | None) -> None:
    cells = text.cells(report) if report else ["no rate passed"]
    print("|", " | ".join([model, work, *cells]), "|", flush=True)
    if report:
        notes = [*text.details(report), *text.problems(report)]
        print(*notes, sep="\n", file=sys.stderr)


def measure(model: str, bundle: Path, photos: Path, seconds: float, *flags: str) -> None:
    with servers.convserve(bundle, "fast", "cuda", *flags) as server:

        def bench(processes: int = 4, **options: int) -> Bench:
            return Bench(
                server.target, images=photos, duration=seconds, processes=processes, **options
            )

        show(model, "JPEG, 16 a call", bench(images_per_call=16).run(ClosedLoop(16)))
        show(model, "pixels, 8 a call", bench(images_per_call=8, pixels=235).run(ClosedLoop(32)))
        show(model, "JPEG, 1 a call", bench().run(ClosedLoop(128)))
        show(model, "JPEG, lone", bench(processes=1).run(ClosedLoop(1)))
        search = bench(processes=2).search(MLPERF_BOUND)
        show(model, "JPEG, p99 under 15 ms", highest_passing(search, MLPERF_BOUND))


def measure_plain(model: str, bundle: Path, photos: Path, seconds: float) -> None:
    """Mosec with the provider's defaults, FP32 and Pillow."""
    for workers in (CORES // 2, CORES - 2):
        settings = servers.PeerSettings(workers, 1, 8, "CUDAExecutionProvider")
        with servers.peer("mosec", Path(sys.executable), bundle / "model.onnx", settings) as server:
            endpoint = MosecEndpoint(server.port)
            bench = server.when_ready(
                Bench, endpoint, images=photos, duration=seconds, warmup=8, processes=2
            )
            show(model, f"plain server, {workers} workers", bench.run(ClosedLoop(16 * workers)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with photos/")
    parser.add_argument("--models", nargs="+", default=["resnet50", "vgg16", "alexnet"])
    parser.add_argument("--random", nargs="*", default=["alexnet"], help="time on random weights")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    if not options.no_tests:
        env = os.environ | {"CONVSERVE_TEST_DATA": str(options.data)}
        subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/gpu"], env=env, check=True)
    print("|", " | ".join(["Model", "Work", *text.COLUMNS]), "|")
    for model in options.models:
        bundle = (
            inputs.random_bundle(model, options.work)
            if model in options.random
            else inputs.bundle(model)
        )
        for flags in ([], ["--cuda-fast-path"]):
            title = " ".join([model, *flags])
            measure(title, bundle, options.data / "photos", options.seconds, *flags)
        if model == "resnet50":
            measure_plain(model, bundle, options.data / "photos", options.seconds)


if __name__ == "__main__":
    main()
