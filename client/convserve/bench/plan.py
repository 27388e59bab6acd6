"""What load to apply, and what counts as passing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from convserve.bench.report import PERCENTILES, Report


@dataclass(frozen=True)
class ClosedLoop:
    """A fixed number of callers. Each sends its next call as soon as it gets an answer."""

    concurrency: int

    def __post_init__(self) -> None:
        if self.concurrency < 1:
            raise ValueError(f"The concurrency must be at least 1, not {self.concurrency}.")

    def __str__(self) -> str:
        return f"concurrency {self.concurrency}"


@dataclass(frozen=True)
class OpenLoop:
    """A fixed number of calls per second, on a schedule that does not wait for the server."""

    rate: float
    arrivals: Literal["poisson", "constant"] = "poisson"

    def __post_init__(self) -> None:
        if not 0 < self.rate <= 1e6:
            raise ValueError(f"The rate must be above 0 and at most 1,000,000, not {self.rate}.")

    def __str__(self) -> str:
        return f"{self.rate:g}/s {self.arrivals}"


Load = ClosedLoop | OpenLoop


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Whatever the thresholds, a run fails if it gets no answers or an image's answer changes."""

    max_latency_ms: Mapping[str, float] = field(default_factory=dict)  # Such as {"p99": 100}.
    min_images_per_s: float = 0
    max_error_share: float = 0
    min_top1: float | None = None

    def __post_init__(self) -> None:
        for name in self.max_latency_ms.keys() - PERCENTILES.keys():
            raise ValueError(f"The percentile {name!r} is not one of {', '.join(PERCENTILES)}.")

    def failures(self, report: Report) -> list[str]:
        if not report.images:
            return ["No image was answered."]
        found = [
            f"The {name} latency is {report.latency_ms[name]:g} ms, over the limit of {limit:g} ms."
            for name, limit in self.max_latency_ms.items()
            if not report.latency_ms[name] <= limit
        ]
        if report.images_per_s < self.min_images_per_s:
            found.append(
                f"The throughput of {report.images_per_s:g} images/s is under "
                f"{self.min_images_per_s:g}."
            )
        if (share := report.errors / (report.images + report.errors)) > self.max_error_share:
            found.append(
                f"{share:.2%} of images failed, over the limit of {self.max_error_share:.2%}."
            )
        if self.min_top1 is not None and report.top1 is None:
            found.append("Top-1 can't be checked: the images have no labels that fit the model.")
        elif self.min_top1 is not None and report.top1_images < report.labelled_images:
            found.append("Top-1 can't be checked: not every image was sent. Pass judge_all=True.")
        elif self.min_top1 and report.top1 is not None and report.top1 < self.min_top1:
            found.append(f"Top-1 is {report.top1:.2%}, under {self.min_top1:.2%}.")
        if report.changed_answers:
            found.append(
                f"The answer changed under load for {', '.join(report.changed_answers[:3])}."
            )
        return found
