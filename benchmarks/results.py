"""The comparison's tables, in Markdown, and its plot."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple, TypedDict

from convserve.bench.text import number


class Result(TypedDict):
    # Images a second in each round, by "convserve: PRECISION" or "RIVAL: VARIANT: SETTINGS".
    rates: dict[str, list[float]]
    notes: dict[str, str]


Results = dict[str, Result]


class Row(NamedTuple):
    work: str
    precision: str
    ours: float
    rivals: dict[str, float]  # Each with its best settings, and the same file as ours.
    ratios: list[float]  # To the best of them, round by round.


def _rows(results: Results) -> Iterator[Row]:
    for work, result in results.items():
        rates = {tuple(name.split(": ")): found for name, found in result["rates"].items()}
        for (server, precision, *_), ours in rates.items():
            variant = "int8" if precision.startswith("fast") else "fp32"
            theirs = [key for key in rates if key[0] != "convserve" and key[1] == variant]
            if server == "convserve" and theirs:
                theirs.sort(key=lambda key: median(rates[key]))
                ratios = [a / b for a, b in zip(ours, rates[theirs[-1]], strict=True)]
                rivals = {key[0]: median(rates[key]) for key in theirs}
                yield Row(work, precision, median(ours), rivals, ratios)


def tables(results: Results) -> str:
    rows = list(_rows(results))
    rivals = sorted({name for row in rows for name in row.rivals})
    lines = [
        ["Workload", "Precision", "convserve", *rivals, "Ratio to the best", "Quartiles"],
        ["---", "---", *["---:"] * (len(rivals) + 3)],
    ]
    for row in rows:
        low, middle, high = quantiles(row.ratios, method="inclusive")
        rates = map(number, [row.ours, *map(row.rivals.get, rivals)])
        lines.append([row.work, row.precision, *rates, f"{middle:.2f}x", f"{low:.2f}-{high:.2f}"])
    notes = [
        f"{work}, {name}: {note}"
        for work, result in results.items()
        for name, note in result["notes"].items()
    ]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def plot(results: Results, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if not (rows := [row for row in _rows(results) if row.precision.startswith("fast")]):
        return
    figure = Figure(figsize=(8.5, 0.6 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    titles = [f"{row.work} ({row.precision})" for row in rows]
    bars = axes.barh(titles, [median(row.ratios) for row in rows], color="#0072b2")
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="#606060", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("throughput relative to the fastest other server with the same int8 file")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})
