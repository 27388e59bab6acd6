"""The report as one self-contained page."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from convserve.bench import text
from convserve.bench.charts import line_chart
from convserve.bench.report import PERCENTILES, Report


def html_report(reports: Sequence[Report], findings: Iterable[str] = ()) -> str:
    """`findings` are shown at the top: a search's result, or thresholds that were missed."""
    served = "; ".join(sorted({name for report in reports for name in report.served}))
    title = escape(f"Load test: {served or 'no answers'}")
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    rows = [_row("th", text.COLUMNS), *(_row("td", text.cells(report)) for report in reports)]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
{_paragraphs(findings, "finding")}
<div class="table"><table>{"".join(rows)}</table></div>
<div class="charts">{"".join(_overview([r for r in reports if r.latency_ms]))}</div>
{"".join(map(_section, reports))}
</html>
"""


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _paragraphs(lines: Iterable[str], kind: str) -> str:
    return "".join(f'<p class="{kind}">{escape(line)}</p>' for line in lines)


def _overview(reports: Sequence[Report]) -> Iterator[str]:
    # Open and closed loops trace different curves. A search has one closed loop, to start from.
    curve = [report for report in reports if report.rate] or reports
    curve = sorted(curve, key=lambda report: report.rate or report.concurrency or 0)
    yield line_chart(
        "Latency against throughput",
        "images a second",
        "latency, ms",
        {p: [(r.images_per_s, r.latency_ms[p]) for r in curve] for p in ("p50", "p90", "p99")},
    )
    yield line_chart(
        "Latency percentiles",
        "percentile",
        "latency, ms",
        {report.load: list(enumerate(report.latency_ms.values())) for report in reports},
        x_names=list(PERCENTILES),
    )


def _section(report: Report) -> str:
    timeline, starts = report.timeline, [part.start_s for part in report.timeline]
    lengths = [
        end - start for start, end in zip(starts, [*starts[1:], report.duration_s], strict=False)
    ]
    throughput = {"answered": [(part.start_s, part.images_per_s) for part in timeline]}
    if report.errors:
        pairs = zip(timeline, lengths, strict=True)
        throughput["failed"] = [(part.start_s, part.errors / max(s, 1e-3)) for part, s in pairs]
    latency = {
        "mean": [(p.start_s, p.mean_latency_ms) for p in timeline if p.mean_latency_ms],
        "max": [(p.start_s, p.max_latency_ms) for p in timeline if p.max_latency_ms],
    }
    parts = [
        f"<h2>{escape(report.load)}</h2>",
        _paragraphs(text.problems(report), "problem"),
        _paragraphs(text.details(report), "detail"),
        '<div class="charts">',
        line_chart("Throughput over time", "seconds", "images a second", throughput),
        line_chart("Latency over time", "seconds, when the call was due", "latency, ms", latency),
        "</div>",
    ]
    return "".join(parts)
