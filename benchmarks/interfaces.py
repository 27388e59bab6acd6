"""Throughput through each interface, and for each image format: `make interfaces DATA=DIR`."""

import argparse
import contextlib
import itertools
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import bare_predictor
import convserve
import inputs
import servers
from convserve.bench import Bench, ClosedLoop
from convserve.bench.text import number
from convserve_models.inference.cores import usable_cores
from convserve_proto.files.images import find_images
from turns import Measure, classify_many, closed_loop, in_turns

# The precision, the images, the calls in flight for each core, and the bare predictor's batch size.
MODELS = {
    "resnet50": ("fast", "photos", 4, 4),
    "mobilenet_v2": ("fast", "photos", 4, 4),
    "lenet5": ("fp32", "digits", 16, 32),
}
PROTOCOLS = {
    "gRPC": ("grpc", ""),
    "Plain HTTP": ("http", ""),
    "Open Inference Protocol, gRPC": ("oip-grpc", ""),
    "Open Inference Protocol, REST": ("oip-http", ""),
    "Open Inference Protocol, gRPC, tensors": ("oip-grpc", ":tensor"),
}
BASELINE = "The bare predictor"


def ways(
    model: str, options: argparse.Namespace, stack: contextlib.ExitStack
) -> Iterator[tuple[str, Measure]]:
    precision, kind, calls, batch = MODELS[model]
    bundle, images = inputs.bundle(model), inputs.images(kind, options.data, options.work)
    seconds = options.seconds
    bare = partial(bare_predictor.images_per_s, bundle, precision, images, batch, seconds)
    yield BASELINE, bare
    copies = math.ceil(bare() * seconds / len(find_images(images)))
    yield "`classify --local --csv`", partial(command, bundle, precision, images, copies)
    loaded = stack.enter_context(convserve.load(bundle, precision=precision, device="cpu"))
    yield "`load`, `classify_many`", partial(classify_many, loaded, images, seconds)
    server = stack.enter_context(servers.convserve(bundle, precision))
    client = stack.enter_context(convserve.Client(server.target))
    yield "`Client.classify_many`", partial(classify_many, client, images, seconds)
    for name, (protocol, view) in PROTOCOLS.items():
        if not (view and kind == "digits"):  # The tester prepares only photos as tensors.
            bench = Bench(
                server.http_target if "http" in protocol else server.target,
                model + view,
                protocol=protocol,
                images=images,
                judge_all=False,
                duration=seconds,
                warmup=seconds / 4,
            )
            yield name, partial(closed_loop, bench, ClosedLoop(calls * usable_cores()))


def command(bundle: Path, precision: str, images: Path, copies: int) -> float:
    """By the time that it reports, which starts once the model is loaded."""
    with tempfile.TemporaryDirectory() as scratch:
        files = list(itertools.product(range(copies), map(Path, find_images(images))))
        for copy, file in files:
            Path(scratch, f"{copy}-{file.name}").symlink_to(file.absolute())
        arguments = ["classify", scratch, f"--local={bundle}", f"--precision={precision}"]
        process = subprocess.run(
            [
                sys.executable,
                "-m",
                "convserve",
                *arguments,
                "--device=cpu",
                f"--csv={scratch}/a.csv",
            ],
            capture_output=True,
            text=True,
            check=True,
        )
    return len(files) / float(re.findall(r" in ([0-9.]+) s\.", process.stderr)[0])


def formats(
    options: argparse.Namespace, stack: contextlib.ExitStack
) -> Iterator[tuple[str, Measure]]:
    loaded = stack.enter_context(convserve.load("mobilenet_v2", precision="fast", device="cpu"))
    for kind in inputs.FORMATS:
        images = inputs.images(kind, options.data, options.work)
        yield kind.upper(), partial(classify_many, loaded, images, options.seconds)


def report(
    title: str,
    contenders: Callable[[contextlib.ExitStack], Iterator[tuple[str, Measure]]],
    rounds: int,
) -> None:
    with contextlib.ExitStack() as stack:
        rates = in_turns(dict(contenders(stack)), rounds)
    first = next(iter(rates.values()))
    print(f"\n| {title} | Images per second | Relative to the first row |\n|---|---:|---:|")
    for name, found in rates.items():
        share = median(a / b for a, b in zip(found, first, strict=True))
        print(f"| {name} | {number(median(found))} | {share:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with photos/ and mnist/")
    parts = [*MODELS, "formats"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seconds", type=float, default=2, help="the length of each turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        contenders = partial(ways, name, options) if name in MODELS else partial(formats, options)
        report(name, contenders, options.rounds)


if __name__ == "__main__":
    main()
