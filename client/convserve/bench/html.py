"""The load test's report as one self-contained HTML page."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import pairwise

from convserve._pages import Table, heading, page, paragraphs, side_by_side, table
from convserve._pages.charts import line_chart, share_bars
from convserve.bench import text
from convserve.bench.report import PERCENTILES, Report

_STAGES = {
    "tester": "The delay between when the call was due and when the tester sent it.",
    "network": "Sending and receiving, and any time that the server does not report.",
    "queue": "Waiting on the server for a free worker. This grows when the server is overloaded.",
    "decode": "Decoding and resizing the batch's images.",
    "inference": "Running the neural network on the batch.",
}


def html_report(reports: Sequence[Report], findings: Iterable[str] = ()) -> str:
    """`findings` are shown at the top: the result of a search, or missed thresholds."""
    parts = [
        paragraphs(map(_setting, reports[:1])),
        paragraphs(findings, "finding"),
        table(
            Table("Runs", _p99_first(text.COLUMNS), [_p99_first(text.cells(r)) for r in reports])
        ),
        side_by_side(_overview([report for report in reports if report.latency_ms])),
        *_time_spent([report for report in reports if report.stages_ms]),
        *map(_section, reports),
    ]
    return page(f"Load test: {text.title(reports)}", parts)


def _p99_first(cells: Sequence[str]) -> list[str]:
    """On a phone, only the first columns show without scrolling."""
    load, rate, p50, p90, p99, *rest = cells
    return [load, rate, p99, p90, p50, *rest]


def _setting(report: Report) -> str:
    images = f"{report.images_per_call} image{'s' * (report.images_per_call > 1)}"
    started = datetime.fromisoformat(report.started)
    return (
        f"Run on {started:%Y-%m-%d at %H:%M} UTC against {report.target}, "
        f"over {report.protocol}, with {images} in each call."
    )


def _time_spent(reports: Sequence[Report]) -> Iterator[str]:
    if reports:
        yield heading("Where the time went")
        bars = [
            (f"{r.load}: {text.number(sum(r.stages_ms.values()))} ms on average", r.stages_ms)
            for r in reports
        ]
        yield share_bars(bars, "ms", _STAGES)


def _overview(reports: Sequence[Report]) -> Iterator[str]:
    # Open and closed loops lie on different curves, so leave out a search's initial closed loop.
    curve = [report for report in reports if report.rate] or reports
    curve = sorted(curve, key=lambda report: report.rate or report.concurrency or 0)
    yield line_chart(
        "Latency against throughput",
        "images per second",
        "latency, ms",
        {p: [(r.images_per_s, r.latency_ms[p]) for r in curve] for p in ("p50", "p90", "p99")},
        point_names=[report.load for report in curve],
    )
    yield line_chart(
        "Latency percentiles",
        "percentile",
        "latency, ms",
        {report.load: list(enumerate(report.latency_ms.values())) for report in reports},
        x_names=list(PERCENTILES),
    )


def _section(report: Report) -> str:
    timeline = report.timeline
    bounds = [*(part.start_s for part in timeline), report.duration_s]
    lengths = [end - start for start, end in pairwise(bounds)]
    throughput = {"answered": [(part.start_s, part.images_per_s) for part in timeline]}
    if report.errors:
        pairs = zip(timeline, lengths, strict=True)
        throughput["failed"] = [(part.start_s, part.errors / max(s, 1e-3)) for part, s in pairs]
    latency = {
        "mean": [(p.start_s, p.mean_latency_ms) for p in timeline if p.mean_latency_ms],
        "max": [(p.start_s, p.max_latency_ms) for p in timeline if p.max_latency_ms],
    }
    charts = [
        line_chart("Throughput over time", "seconds", "images per second", throughput),
        line_chart("Latency over time", "when the call was due, seconds", "latency, ms", latency),
    ]
    words = paragraphs(text.problems(report), "problem") + paragraphs(text.details(report))
    return heading(report.load) + words + side_by_side(charts)
