"""The comparison's tables, in Markdown, and its plot."""

from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import TypedDict

from convserve.bench.text import number


class Result(TypedDict):
    rates: dict[str, list[float]]  # By "SERVER PRECISION": images a second in each repeat.
    notes: dict[str, str]


Results = dict[str, Result]


def _medians(result: Result) -> dict[str, float]:
    return {name: median(rates) for name, rates in result["rates"].items()}


def _best_peer(rates: dict[str, float], precision: str) -> float | None:
    return max(
        filter(None, (rates.get(f"{peer} {precision}") for peer in ("mosec", "triton"))),
        default=None,
    )


def _ratio(ours: float, theirs: float | None) -> str:
    return f"{ours / theirs:.2f}x" if theirs else "-"


def _table(title: str, header: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [header, " | ".join(["---"] + ["---:"] * header.count("|")), *map(" | ".join, rows)]
    return "\n".join([title, "", *(f"| {line} |" for line in lines), ""])


def tables(results: Results) -> str:
    medians = {title: _medians(result) for title, result in results.items()}

    def against(ours: str, precision: str) -> Iterable[list[str]]:
        for title, rates in medians.items():
            if ours in rates:
                columns = (ours, f"mosec {precision}", f"triton {precision}")
                ratio = _ratio(rates[ours], _best_peer(rates, precision))
                yield [title, *(number(rates.get(name)) for name in columns), ratio]

    header = "Work | convserve | Mosec | Triton | Against the better"
    floors = [
        [title, number(rates["floor int8"]), f"{rates['convserve int8'] / rates['floor int8']:.0%}"]
        for title, rates in medians.items()
        if "floor int8" in rates
    ]
    details = [
        [f"{title}: {name}", ", ".join(map(number, rates)), result["notes"].get(name, "")]
        for title, result in results.items()
        for name, rates in result["rates"].items()
    ]
    return "\n".join(
        [
            _table("Every repeat, in images a second", "Run | Repeats | Notes", details),
            _table(
                "`--precision fast`, against rivals with FP32",
                header,
                against("convserve int8", "fp32"),
            ),
            _table("Rivals handed convserve's int8", header, against("convserve int8", "int8")),
            _table("FP32 on both sides", header, against("convserve fp32", "fp32")),
            _table(
                "`classify_many`, against one-image calls",
                header,
                against("convserve classify_many", "fp32"),
            ),
            _table("The floor, in int8", "Work | Floor | convserve's share", floors),
        ]
    )


def plot(results: Results, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    works = {
        title: rates
        for title, result in results.items()
        if _best_peer(rates := _medians(result), "int8")
    }
    if not works:
        return
    series = {
        "better rival, FP32": ("#b0b0b0", lambda rates: _best_peer(rates, "fp32")),
        "convserve, FP32": ("#56b4e9", lambda rates: rates["convserve fp32"]),
        "better rival, given our int8": ("#606060", lambda rates: _best_peer(rates, "int8")),
        "convserve --precision fast": ("#0072b2", lambda rates: rates["convserve int8"]),
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    for n, (label, (colour, rate)) in enumerate(series.items()):
        ratios = [rate(rates) / _best_peer(rates, "fp32") for rates in works.values()]
        places = [place + (n - 1.5) * 0.21 for place in range(len(works))]
        axes.bar_label(axes.bar(places, ratios, 0.2, label=label, color=colour), fmt="%.1f", size=8)
    axes.set_xticks(range(len(works)), [title.replace(", ", "\n") for title in works])
    axes.set_ylabel("speed, relative to the\nbetter rival with FP32")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})
