"""The text of a report, which the terminal and the HTML page share."""

from collections.abc import Iterator, Sequence

from convserve.bench.report import Report

COLUMNS = ("Load", "Images/s", "p50 ms", "p90 ms", "p99 ms", "Max ms", "Errors", "Top-1")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def title(reports: Sequence[Report]) -> str:
    """Names the models that answered, or the server if its replies don't name them."""
    served = {name for report in reports for name in report.served}
    names = "; ".join(sorted(served or {report.target for report in reports}))
    drafted = any(report.draft_images for report in reports)
    return f"{names}, with a draft network" if drafted else names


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
        yield f"Top-1 covers {report.top1_images:,} of {report.labelled_images:,} labeled images."
    if report.draft_images:
        yield f"The draft network answered {report.draft_images / report.images:.1%} of the images."
    if report.images:
        stages = ", ".join(f"{name} {number(ms)}" for name, ms in report.stages_ms.items())
        yield f"Mean time in ms: {stages}."
    if sizes := report.batch_sizes:
        common = sorted(sorted(sizes, key=lambda size: -sizes[size])[:5])
        shares = ", ".join(f"{sizes[n] / report.images:.0%} in batches of {n}" for n in common)
        yield f"Of the images, the server ran {shares}."
    yield (
        f"The answer changed for {len(report.changed_answers)} of {report.distinct_images:,} "
        f"distinct images. The tester used {report.tester_cores:.2f} cores."
    )


def problems(report: Report) -> Iterator[str]:
    for status, count in report.errors_by_status.items():
        yield f"{count:,} images failed with {status}. For example: {report.error_examples[status]}"
    yield from report.warnings
