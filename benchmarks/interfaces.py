"""ResNet-50's throughput through each interface of one server: `make interfaces DATA=DIR`."""

import argparse
import statistics
from pathlib import Path

import servers
from convserve.bench import Bench, ClosedLoop, Thresholds
from convserve_models.inference.cores import usable_cores

WAYS = {
    "convserve.v1": ("grpc", "resnet50"),
    "Plain HTTP": ("http", "resnet50"),
    "OIP gRPC, files": ("oip-grpc", "resnet50"),
    "OIP REST, files": ("oip-http", "resnet50"),
    "OIP gRPC, tensors": ("oip-grpc", "resnet50:tensor"),
    "OIP REST, tensors": ("oip-http", "resnet50:tensor"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with photos/")
    parser.add_argument("--precision", choices=["fp32", "fast"], default="fast")
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--repeats", type=int, default=5)
    options, load = parser.parse_args(), ClosedLoop(4 * usable_cores())

    with servers.convserve("resnet50", options.precision) as server:
        benches = {
            name: Bench(
                server.http_target if "http" in protocol else server.target,
                model,
                protocol=protocol,
                images=options.data / "photos",
                duration=options.seconds,
            )
            for name, (protocol, model) in WAYS.items()
        }
        rates: dict[str, list[float]] = {name: [] for name in WAYS}
        for _ in range(options.repeats):
            for name, bench in benches.items():
                if failures := Thresholds(min_top1=0.8).failures(report := bench.run(load)):
                    raise RuntimeError(f"{name}: {failures} {report.error_examples}")
                rates[name].append(load.concurrency * 1000 / sum(report.stages_ms.values()))

    native = statistics.median(rates["convserve.v1"])
    for name, found in rates.items():
        rate, repeats = statistics.median(found), ", ".join(f"{each:.1f}" for each in found)
        print(f"| {name} | {rate:.1f} | {rate / native:.1%} | {repeats} |")


if __name__ == "__main__":
    main()
