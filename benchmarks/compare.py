"""convserve beside Triton and Mosec, on the same cores, in turns: `make benchmark DATA=DIR`."""

import argparse
import contextlib
import functools
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import inputs
import servers
from convserve import Client
from convserve.bench import Bench, ClosedLoop
from convserve.bench.workload import built_in_images, load_samples
from convserve_models.bundle import read_manifest
from convserve_models.inference.cores import usable_cores
from mosec_endpoint import MosecEndpoint
from results import Results, plot, tables
from servers import PeerSettings
from turns import Measure, classify_many, closed_loop, in_turns

CORES = usable_cores()
# Each rival's server, and the provider that runs its network.
PEERS = {
    "Mosec": ("mosec", "CPUExecutionProvider"),
    "Mosec with OpenVINO": ("mosec", "OpenVINO"),
    "Triton": ("triton", "CPUExecutionProvider"),
}
VARIANTS = {"fp32": "fp32", "fast": "int8", "fastest": "int8"}


class Work(NamedTuple):
    title: str
    model: str
    images: str = "photos"
    precisions: tuple[str, ...] = ("fp32", "fast")
    concurrency: int = 4 * CORES  # 1 measures a lone request, as 1 / p50.
    batches: tuple[int, ...] = (2, 1, 4)  # The rivals take the first, and with --tune try all.
    slowness: float = 1  # Its turns are this much longer.


WORKS = {
    "unseen": Work("ResNet-50, thumbnails", "resnet50", "unseen", ("fast", "fastest")),
    "resnet50": Work("ResNet-50", "resnet50"),
    "resnet18": Work("ResNet-18", "resnet18"),
    "vgg16": Work("VGG-16", "vgg16", batches=(4, 1, 2), slowness=2),
    "mobilenet_v2": Work("MobileNetV2", "mobilenet_v2"),
    "efficientnet_b0": Work("EfficientNet-B0", "efficientnet_b0"),
    "large": Work(
        "ResNet-50, 12 MP photos", "resnet50", "large", ("fast",), batches=(1,), slowness=2
    ),
    "lone": Work("ResNet-50, one call at a time", "resnet50", "photos", ("fast",), 1, (1,)),
    "lenet5": Work("LeNet-5", "lenet5", "digits", ("fp32",), 16 * CORES, (16, 8)),
}


class Comparison:
    """One piece of work. Every contender stays up, idle while another is measured."""

    def __init__(self, work: Work, options: argparse.Namespace) -> None:
        self.work, self.options, self.seconds = work, options, options.seconds * work.slowness
        self.bundle = inputs.bundle(work.model)
        self.images = inputs.images(work.images, options.data, options.work)
        self.load = ClosedLoop(work.concurrency)
        self.notes: dict[str, str] = {}

    def run(self) -> dict[str, list[float]]:
        rates = {}
        for variant, precisions in itertools.groupby(self.work.precisions, VARIANTS.get):
            with contextlib.ExitStack() as stack:
                contenders = dict(self._peers(stack, variant))
                for precision in precisions:
                    contenders |= dict(self._ours(stack, precision))
                rates |= in_turns(contenders, self.options.rounds)
        for name, found in rates.items():
            print(f"{self.work.title}: {name}: {median(found)}/s", file=sys.stderr)
        return rates

    def _ours(self, stack: contextlib.ExitStack, precision: str) -> Iterator[tuple[str, Measure]]:
        name = f"convserve: {precision}"
        server = stack.enter_context(servers.convserve(self.bundle, precision))
        client = stack.enter_context(Client(server.target))
        first = client.classify(load_samples(built_in_images())[0].data)
        first_answer = time.perf_counter() - server.started
        assert first.precision == VARIANTS[precision]
        assert client.list_models()[0].draft == (precision == "fastest")
        bench = self._bench(server.target)

        def measure() -> float:
            rate = closed_loop(bench, self.load)
            self.notes[name] = (
                f"first answer after {first_answer:.1f} s; {server.megabytes():.0f} MB"
            )
            return rate

        yield name, measure
        if self.work.model == "lenet5":
            yield (
                "convserve: classify_many",
                functools.partial(classify_many, client, self.images, self.seconds),
            )

    def _peers(self, stack: contextlib.ExitStack, variant: str) -> Iterator[tuple[str, Measure]]:
        graph = self.bundle / read_manifest(self.bundle).variants[variant].plain_graph
        # Workers, threads and batch size.
        choices = [(CORES, 1, batch) for batch in self.work.batches]
        choices.insert(len(choices) if self.work.concurrency > 1 else 0, (1, CORES, choices[0][2]))
        tried = choices if self.options.tune else choices[:1]
        for name, choice in itertools.product(self.options.peers, tried):
            program, provider = PEERS[name]
            settings = PeerSettings(*choice, provider)
            server = stack.enter_context(
                servers.peer(program, self.options.peer_python, graph, settings)
            )
            if program == "mosec":
                bench = server.when_ready(self._bench, MosecEndpoint(server.port))
            else:
                triton = {"model": "classifier", "protocol": "oip-grpc"}
                bench = server.when_ready(self._bench, server.target, **triton)
            title = "{}: {}: {} workers, {} threads, batch {}".format(name, variant, *choice)
            yield title, functools.partial(closed_loop, bench, self.load)

    def _bench(self, target: str | MosecEndpoint, **options: str) -> Bench:
        return Bench(
            target,
            images=self.images,
            judge_all=False,
            duration=self.seconds,
            warmup=self.seconds / 4,
            processes=max(1, CORES // 8),
            **options,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with photos/, unseen/ and mnist/")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--seconds", type=float, default=1, help="the length of each turn")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--tune", action="store_true", help="try the other servers' other settings too"
    )
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--peer-python", type=Path, default=Path(".venv-peers/bin/python"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    results: Results = {}
    for key in options.only:
        comparison = Comparison(WORKS[key], options)
        results[WORKS[key].title] = {"rates": comparison.run(), "notes": comparison.notes}
        (options.work / "results.json").write_text(json.dumps(results, indent=2))
    print(tables(results))
    plot(results, options.work / "throughput.svg")


if __name__ == "__main__":
    main()
