"""Turns a run's tally into its report."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convserve.bench.judging import AccuracyCheck
from convserve.bench.plan import ClosedLoop, Load, OpenLoop
from convserve.bench.report import PERCENTILES, Interval, Report
from convserve.bench.tally import Slice, Tally
from convserve.bench.workload import Sample

_BUSY_CORES = 0.8  # A Python process can use little more than one core.
_CALLS_FOR_P99 = 100


class Setting(NamedTuple):
    started: str
    target: str
    protocol: str


def summarize(
    tally: Tally,
    load: Load,
    samples: Sequence[Sample],
    accuracy: AccuracyCheck,
    images_per_call: int,
    seconds: float,
    setting: Setting,
) -> Report:
    """`seconds` is the measured time. After Ctrl-C, it is less than the planned duration."""
    correct = accuracy.correct(
        {samples[n].path: reply.answer for n, reply in tally.answers.items()}
    )
    arrived = sum(part.answers for part in tally.slices.values())
    return Report(
        **setting._asdict(),
        load=str(load),
        concurrency=load.concurrency if isinstance(load, ClosedLoop) else None,
        rate=load.rate if isinstance(load, OpenLoop) else None,
        images_per_call=images_per_call,
        served=["{} v{}, {} on {}".format(*served) for served in sorted(tally.served)],
        duration_s=round(seconds, 3),
        interrupted=seconds < tally.duration,
        images_per_s=round(arrived / seconds, 2) if seconds else 0,
        images=tally.images,
        draft_images=tally.draft_images,
        latency_ms={
            name: tally.latency.percentile_ms(percent)
            for name, percent in PERCENTILES.items()
            if tally.latency
        },
        errors=tally.errors.total(),
        errors_by_status=dict(tally.errors),
        error_examples=tally.examples,
        top1=sum(correct) / len(correct) if correct else None,
        top1_images=len(correct),
        labelled_images=len(accuracy.truth),
        distinct_images=len(tally.answers),
        changed_answers=sorted(samples[number].name for number in tally.changed),
        stages_ms=_stages(tally),
        batch_sizes=dict(sorted(tally.batch_sizes.items())),
        tester_cores=round(sum(tally.cores_used), 2),
        warnings=[*accuracy.warnings, *_warnings(tally)],
        timeline=list(_timeline(tally, seconds)),
    )


def _stages(tally: Tally) -> dict[str, float]:
    if not tally.images:
        return {}
    latency, tester, queue, decode, inference = (total / tally.images for total in tally.total_ms)
    network = latency - tester - queue - decode - inference
    stages = {
        "tester": tester,
        "network": network,
        "queue": queue,
        "decode": decode,
        "inference": inference,
    }
    return {name: round(value, 3) for name, value in stages.items()}


def _timeline(tally: Tally, seconds: float) -> Iterator[Interval]:
    for number in range(math.ceil(seconds / tally.interval - 1e-9)):
        start, part = number * tally.interval, tally.slices.get(number, Slice())
        calls = part.timed_calls
        yield Interval(
            start_s=round(start, 3),
            images_per_s=round(part.answers / min(tally.interval, seconds - start), 2),
            errors=part.errors,
            mean_latency_ms=round(part.total_latency / calls * 1e3, 3) if calls else None,
            max_latency_ms=round(part.max_latency * 1e3, 3) if calls else None,
        )


def _warnings(tally: Tally) -> Iterator[str]:
    remedy = "Use more --processes, or run it on another machine."
    if unsent := tally.errors["NOT_SENT"]:
        yield f"The tester was the bottleneck: {unsent:,} images were never sent. {remedy}"
    elif (busiest := max(tally.cores_used, default=0)) > _BUSY_CORES:
        yield (
            f"The tester may be the bottleneck: one of its processes used {busiest:.0%} of a "
            f"core. {remedy}"
        )
    late = tally.lateness.percentile_ms(99)
    if late > max(2, 0.2 * tally.latency.percentile_ms(99)):
        yield f"The tester sent calls {late:.1f} ms late at p99, which counts as latency. {remedy}"
    if 0 < len(tally.latency) < _CALLS_FOR_P99:
        yield f"{len(tally.latency)} calls are too few for a reliable p99. Use a longer --duration."
    for status, count in tally.warmup_errors.items():
        yield f"{count} images failed with {status} during the warm-up. They are not counted."
    if waits := tally.abandoned_waits:
        yield (
            f"{len(waits)} calls were still unanswered when the run stopped, and are not counted. "
            f"The oldest had waited {max(waits):.2f} s."
        )
