"""A report in words and cells, for the terminal and the HTML page alike."""

from collections.abc import Iterator

from convserve.bench.report import Report

COLUMNS = ("Load", "Images/s", "p50 ms", "p90 ms", "p99 ms", "Max ms", "Errors", "Top-1")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return (
        f"{value:,.0f}"
        if abs(value) >= 100
        else f"{value:.1f}"
        if abs(value) >= 10
        else f"{value:.2f}"
    )


def cells(report: Report) -> list[str]:
    return [
        report.load,
        number(report.images_per_s),
        *(number(report.latency_ms.get(name)) for name in ("p50", "p90", "p99", "max")),
        f"{report.errors:,}",
        "-" if report.top1 is None else f"{report.top1:.1%}",
    ]


def details(report: Report) -> Iterator[str]:
    if report.interrupted:
        yield f"Interrupted after {report.duration_s:.1f} s."
    if report.top1_images:
        yield f"Top-1 covers {report.top1_images:,} of {report.labelled_images:,} labelled images."
    if report.images:
        stages = ", ".join(f"{name} {number(ms)}" for name, ms in report.stages_ms.items())
        yield f"Mean time in ms: {stages}."
    if sizes := report.batch_sizes:
        common = sorted(sorted(sizes, key=lambda size: -sizes[size])[:5])
        shares = ", ".join(f"{size} for {sizes[size] / report.images:.0%}" for size in common)
        yield f"Batch sizes: {shares} of images."
    yield (
        f"{len(report.changed_answers)} of {report.distinct_images:,} different images changed "
        f"their answer. The tester used {report.tester_cores:.2f} cores."
    )


def problems(report: Report) -> Iterator[str]:
    for status, count in report.errors_by_status.items():
        yield f"{count:,} images failed with {status}, as in: {report.error_examples[status]}"
    yield from report.warnings
