"""The results of one run. `dataclasses.asdict` gives the JSON that docs/load-testing.md lists."""

from dataclasses import dataclass

PERCENTILES = {"p50": 50, "p75": 75, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}


@dataclass(frozen=True)
class Interval:
    """A slice of a run. An answer is counted when it arrives, and its latency when it was due."""

    start_s: float
    images_per_s: float
    errors: int
    mean_latency_ms: float | None
    max_latency_ms: float | None


@dataclass(frozen=True, kw_only=True)
class Report:
    started: str  # In ISO 8601, in UTC.
    target: str
    protocol: str
    load: str
    concurrency: int | None
    rate: float | None
    images_per_call: int
    served: list[str]  # The models that answered, such as "resnet50 v1, int8 on cpu".
    duration_s: float
    interrupted: bool

    images_per_s: float  # Answers that arrived within the duration.
    images: int  # Answers to calls that were due within it, however late they came.
    draft_images: int  # How many of those came from a draft network.
    latency_ms: dict[str, float]  # Keyed as PERCENTILES is. Empty if nothing was answered.
    errors: int
    errors_by_status: dict[str, int]
    error_examples: dict[str, str]

    top1: float | None  # Each image counts once.
    top1_images: int
    labelled_images: int
    distinct_images: int
    changed_answers: list[str]

    stages_ms: dict[str, float]  # Means, which add up to the mean latency of the answers.
    batch_sizes: dict[int, int]  # How many images ran in a batch of each size.
    tester_cores: float
    warnings: list[str]
    timeline: list[Interval]
