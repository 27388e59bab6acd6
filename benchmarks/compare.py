"""convserve beside Triton and Mosec, on the same cores, in turns: `make benchmark DATA=DIR`."""

import argparse
import contextlib
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import floor
import inputs
import servers
from convserve import Client
from convserve.bench import Bench, ClosedLoop, Thresholds
from convserve.bench.workload import built_in_images, load_samples
from convserve_models.bundle import read_manifest
from convserve_models.inference.cores import usable_cores
from convserve_proto.files.labelled import read_image_set
from mosec_endpoint import MosecEndpoint
from results import Results, plot, tables
from servers import PeerSettings

CORES = usable_cores()
PEERS = ("mosec", "triton")
CHOICES = {"fp32": "fp32", "int8": "fast"}
TUNING_SECONDS = 3

Measure = Callable[[], float]


class Work(NamedTuple):
    title: str
    model: str
    images: str
    concurrency: int  # 1 measures a lone request, as 1 / p50.
    batches: tuple[int, ...]  # The batch sizes that the rivals and the floor try.
    precisions: tuple[str, ...] = ("fp32", "int8")


WORKS = {
    "resnet50": Work("ResNet-50", "resnet50", "photos", 4 * CORES, (1, 4)),
    "resnet18": Work("ResNet-18", "resnet18", "photos", 4 * CORES, (1, 4)),
    "vgg16": Work("VGG-16", "vgg16", "photos", 4 * CORES, (1, 2)),
    "mobilenet_v2": Work("MobileNetV2", "mobilenet_v2", "photos", 4 * CORES, (1, 4)),
    "efficientnet_b0": Work("EfficientNet-B0", "efficientnet_b0", "photos", 4 * CORES, (1, 4)),
    "alexnet": Work("AlexNet", "alexnet", "photos", 16 * CORES, (4, 8)),
    "large": Work("ResNet-50, 12 MP", "resnet50", "large", 4 * CORES, (1,)),
    "lone": Work("ResNet-50, lone request", "resnet50", "photos", 1, (1,)),
    "lenet5": Work("LeNet-5", "lenet5", "digits", 16 * CORES, (8, 16), ("fp32",)),
}


class Comparison:
    """One piece of work. Every contender stays up, idle while another is measured."""

    def __init__(self, work: Work, options: argparse.Namespace) -> None:
        self.work, self.options = work, options
        self.bundle = (
            inputs.random_bundle(work.model, options.work, options.data / "photos")
            if work.model == "alexnet"
            else inputs.bundle(work.model)
        )
        self.images = inputs.images(work.images, options.data, options.work)
        self.notes: dict[str, str] = {}

    def run(self) -> dict[str, list[float]]:
        with contextlib.ExitStack() as stack:
            contenders = {}
            for precision in self.work.precisions:
                contenders |= dict(self._ours(stack, precision))
                for name in self.options.peers:
                    contenders[f"{name} {precision}"] = self._best_peer(stack, name, precision)
            rates: dict[str, list[float]] = {name: [] for name in contenders}
            for _ in range(self.options.repeats):
                for name, measure in contenders.items():
                    rates[name].append(round(measure(), 2))
                    print(f"{self.work.title}: {name}: {rates[name][-1]}/s", file=sys.stderr)
            return rates

    def _ours(self, stack: contextlib.ExitStack, precision: str) -> Iterator[tuple[str, Measure]]:
        name, seconds = f"convserve {precision}", self.options.seconds
        server = stack.enter_context(servers.convserve(self.bundle, CHOICES[precision]))
        client = stack.enter_context(Client(server.target))
        assert client.classify(load_samples(built_in_images())[0].data).precision == precision
        first_answer = time.perf_counter() - server.started
        bench = self._bench(server.target, seconds)

        def measure() -> float:
            rate = self._rate(bench)
            self.notes[name] = (
                f"first answer after {first_answer:.1f} s; {server.megabytes():.0f} MB"
            )
            return rate

        yield name, measure
        if self.work.model == "lenet5":
            yield "convserve classify_many", functools.partial(self._classify_many, client)
        elif precision == "int8" and self.work.concurrency > 1:
            run = functools.partial(
                floor.images_per_s, self.bundle, CHOICES[precision], self.images
            )
            batch = max(self.work.batches, key=lambda batch: run(batch, TUNING_SECONDS))
            yield "floor int8", functools.partial(run, batch, seconds)

    def _best_peer(self, stack: contextlib.ExitStack, name: str, precision: str) -> Measure:
        graph = self.bundle / read_manifest(self.bundle).variants[precision].plain_graph

        def start(within: contextlib.ExitStack, settings: PeerSettings, seconds: float) -> Bench:
            server = within.enter_context(
                servers.peer(name, self.options.peer_python, graph, settings)
            )
            if name == "mosec":
                return server.when_ready(self._bench, MosecEndpoint(server.port), seconds)
            triton = {"model": "classifier", "protocol": "oip-grpc"}
            return server.when_ready(self._bench, server.target, seconds, **triton)

        def trial(settings: PeerSettings) -> float:
            with contextlib.ExitStack() as brief:
                return self._rate(start(brief, settings, TUNING_SECONDS))

        candidates = [PeerSettings(CORES, 1, batch) for batch in self.work.batches]
        candidates.append(PeerSettings(1, CORES, self.work.batches[-1]))
        best = max(candidates, key=trial)
        self.notes[f"{name} {precision}"] = ", ".join(
            f"{k} {v}" for k, v in best._asdict().items() if k != "provider"
        )
        return functools.partial(self._rate, start(stack, best, self.options.seconds))

    def _bench(self, target: str | MosecEndpoint, seconds: float, **options: str) -> Bench:
        processes = max(1, CORES // 8)
        return Bench(target, images=self.images, duration=seconds, processes=processes, **options)

    def _rate(self, bench: Bench) -> float:
        report = bench.run(ClosedLoop(self.work.concurrency))
        if report.interrupted:
            raise KeyboardInterrupt
        # A server that is quick because it is wrong must not count.
        judged = self.work.model != "alexnet" and report.top1 is not None
        if failures := Thresholds(min_top1=0.5 if judged else None).failures(report):
            raise RuntimeError(f"{failures} {report.error_examples}")
        if self.work.concurrency == 1:
            return 1000 / report.latency_ms["p50"]
        # Little's law. Counting answers is coarse when they are few and come in batches.
        return self.work.concurrency * 1000 / sum(report.stages_ms.values())

    def _classify_many(self, client: Client) -> float:
        files = itertools.cycle(sample.data for sample in load_samples(read_image_set(self.images)))
        started = time.perf_counter()
        feed = itertools.takewhile(
            lambda _: time.perf_counter() < started + self.options.seconds, files
        )
        return sum(1 for _ in client.classify_many(feed)) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with photos/ and mnist/")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--repeats", type=int, default=3)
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
