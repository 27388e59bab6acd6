"""What `convserve inspect` shows in a terminal."""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from convserve.cli.terminal import printable
from convserve_models.bundle.manifest import Preprocessing
from convserve_models.bundle.verdict import describe, describe_draft
from convserve_models.cost.layers import Layer, Shape, sides
from convserve_models.inspect.report import BundleFacts, Report, Timing

_PARAMETERS, _COMPUTE, _TIME = "cyan", "magenta", "yellow"
_EIGHTHS = " ▏▎▍▌▋▊▉█"
_MIN_NAME_WIDTH = 12
_MIN_BAR, _MAX_BAR = 5, 20


def print_report(report: Report) -> None:
    """Everything is printed as Text, since rich would read markup in a str."""
    console = Console()

    def say(*paragraphs: str) -> None:
        console.print()
        for paragraph in paragraphs:
            for line in Text(printable(paragraph)).wrap(console, console.width):
                line.rstrip()
                console.print(line)

    console.print(
        Text(printable(f"{report.model}, with an input of {sides(report.input_shape)}"), "bold")
    )
    _print_layers(console, report)
    _print_kinds(console, report)
    say(*_summary(report))
    if report.timings:
        _print_times(console, report)
        runs = min(timing.runs for timing in report.timings.values())
        say(
            f"Times are for one image on one CPU core, and are medians of at least {runs} runs. A "
            "layer's time includes any operators that onnxruntime fused into it. Rows in "
            "parentheses belong to no layer."
        )
    if report.bundle:
        say(*_bundle_lines(report.bundle))
    if report.notes:
        say(*report.notes)


class _Bars(NamedTuple):
    shares: list[float]  # Each row's length, as a share of the column's width.
    style: str

    def cell(self, row: int, width: int) -> Text:
        length = self.shares[row] * width
        if sys.stdout.encoding.lower().startswith("utf"):
            whole, part = divmod(round(length * 8), 8)
            bar = (_EIGHTHS[-1] * whole + _EIGHTHS[part]).rstrip()
        else:
            bar = "#" * round(length)
        return Text(bar.ljust(width), self.style)


class _Table:
    """Bars fill the spare width. On a narrow terminal, names are shortened but numbers are not."""

    def __init__(self, heading: str, names: Sequence[str]) -> None:
        self._names = [printable(name) for name in (heading, *names)]
        self._columns: list[list[Text] | _Bars] = []

    def add(self, heading: str, cells: Sequence[str], left: bool = False) -> None:
        width = max(map(len, (heading, *cells)))
        align = str.ljust if left else str.rjust
        self._columns.append([Text(align(cell, width)) for cell in (heading, *cells)])

    def add_bars(self, values: Sequence[float], style: str, full: float = 0) -> None:
        """A value of `full` fills the column, and defaults to the largest. Totals have no bar."""
        full = full or max(values, default=0) or 1
        self._columns.append(_Bars([0, *(value / full for value in values), 0], style))

    def print(self, console: Console, total: bool = True) -> None:
        figures = [column for column in self._columns if isinstance(column, list)]
        bars = len(self._columns) - len(figures)
        room = console.width - len(self._columns) - sum(len(column[0]) for column in figures)
        longest = max(map(cell_len, self._names))
        bar_width = min(max((room - longest) // bars, _MIN_BAR), _MAX_BAR)
        name_width = longest
        if console.is_terminal:
            name_width = min(longest, max(room - bars * bar_width, _MIN_NAME_WIDTH))
        console.print()
        for row, name in enumerate(self._names):
            cells = [_fitted(name, name_width)]
            for column in self._columns:
                cells.append(
                    column[row] if isinstance(column, list) else column.cell(row, bar_width)
                )
            line = Text(" ").join(cells)
            line.rstrip()
            if row == 0 or (total and row == len(self._names) - 1):
                line.stylize("bold")
            console.print(line, soft_wrap=True)


def _fitted(name: str, width: int) -> Text:
    """Pads or shortens a name. It keeps the end, which distinguishes it from its neighbors."""
    if cell_len(name) > width:
        name = name[-width:]
        while cell_len(name) > width - 2:
            name = name[1:]
        name = f"..{name}"
    return Text(name + " " * (width - cell_len(name)))


def _print_layers(console: Console, report: Report) -> None:
    layers = report.layers
    windows = [layer.window for layer in layers]
    parameters = [layer.parameters for layer in layers]
    work = [layer.multiply_adds for layer in layers]
    table = _Table("Layer", [*(layer.name for layer in layers), "Total"])
    table.add("Filter", [*map(_filter, layers), ""], left=True)
    table.add("S", [*(_once(window.stride) if window else "" for window in windows), ""])
    table.add("P", [*(_once(window.padding) if window else "" for window in windows), ""])
    table.add("Output", [*(sides(layer.output_shape) for layer in layers), ""])
    table.add("Params", [f"{n:,}" if n else "" for n in (*parameters, report.parameters)])
    table.add_bars(parameters, _PARAMETERS)
    table.add("Mul-adds", [_rounded(n) if n else "" for n in (*work, report.multiply_adds)])
    table.add_bars(work, _COMPUTE)
    table.print(console)


def _print_kinds(console: Console, report: Report) -> None:
    costly = [layer for layer in report.layers if layer.parameters or layer.multiply_adds]
    kinds = {layer.kind: [each for each in costly if each.kind == layer.kind] for layer in costly}
    shares = [_shares(layers, report) for layers in kinds.values()]
    table = _Table("Kind", list(kinds))
    table.add("Layers", [str(len(layers)) for layers in kinds.values()])
    for at, (heading, style) in enumerate([("Parameters", _PARAMETERS), ("Mul-adds", _COMPUTE)]):
        table.add(f" {heading}", [f"{share[at]:.1%}" for share in shares])
        table.add_bars([share[at] for share in shares], style, full=1)
    table.print(console, total=False)


def _summary(report: Report) -> Iterator[str]:
    yield f"{report.parameters:,} parameters; {report.multiply_adds:,} multiply-adds per image."
    heaviest: list[Layer] = []
    for layer in sorted(report.layers, key=lambda layer: -layer.parameters):
        heaviest.append(layer)
        parameters, work = _shares(heaviest, report)
        if parameters >= 0.5:
            many = f"{len(heaviest)} of the {len(report.layers)} layers have"
            who = many if heaviest[1:] else f"{layer.name} alone has"
            yield f"{who} {parameters:.1%} of the parameters and {work:.1%} of the multiply-adds."
            return


def _print_times(console: Console, report: Report) -> None:
    timings = report.timings.values()
    layers = [each for each in report.layers if any(each.name in t.layers_ms for t in timings)]
    others = sorted({operator for timing in timings for operator in timing.other_ms})
    rest = [f"({name})" for name in (*others, "overhead")]

    def times(timing: Timing) -> list[float | None]:
        own = [timing.layers_ms.get(layer.name) for layer in layers]
        return [*own, *map(timing.other_ms.get, others), timing.overhead_ms]

    table = _Table("Layer", [*(layer.name for layer in layers), *rest, "Total"])
    work = [*(layer.multiply_adds for layer in layers), *[0] * len(rest)]
    table.add("Mul-adds", [_rounded(n) if n else "" for n in (*work, report.multiply_adds)])
    table.add_bars(work, _COMPUTE)
    slowest = max(ms or 0 for timing in timings for ms in times(timing))
    for precision, timing in report.timings.items():
        cells = ["" if ms is None else f"{ms:.3f}" for ms in (*times(timing), timing.total_ms)]
        table.add(f"{precision} ms", cells)
        table.add_bars([ms or 0 for ms in times(timing)], _TIME, full=slowest)
    table.print(console)


def _bundle_lines(bundle: BundleFacts) -> Iterator[str]:
    source = bundle.source
    yield f"Source: {source.architecture}, {bundle.classes:,} classes, from {source.weights}"
    yield f"License: {source.licence}"
    yield f"Preprocessing: {_steps(bundle.preprocessing)}"
    for precision, variant in bundle.variants.items():
        weights = f"{variant.weights_bytes / 1e6:.3g} MB of weights"
        gate = f"; passed the accuracy gate with {describe(variant.gate)}" if variant.gate else ""
        yield f"Variant {precision}: {weights}{gate}"
    if draft := bundle.draft:
        yield f"Draft: {draft.name} in {draft.precision}, which {describe_draft(draft)}"
        yield f"Draft's license: {draft.source.licence}"


def _steps(recipe: Preprocessing) -> str:
    size = sides(recipe.shape[:2])
    resize = f"{recipe.interpolation} resize"
    fit = {
        "crop": f"{resize} of the shorter side to {recipe.shorter_side}; {size} center crop",
        "squash": f"{resize} of the whole image to {size}",
        "digit": f"the digit is scaled and centered in {size}",
    }[recipe.fit]
    mean, std = (", ".join(f"{v:g}" for v in values) for values in (recipe.mean, recipe.std))
    return f"{fit}; mean {mean}; standard deviation {std}"


def _shares(layers: Sequence[Layer], report: Report) -> tuple[float, float]:
    """Returns the layers' share of all parameters, and their share of all multiply-adds."""
    return (
        sum(layer.parameters for layer in layers) / (report.parameters or 1),
        sum(layer.multiply_adds for layer in layers) / (report.multiply_adds or 1),
    )


def _filter(layer: Layer) -> str:
    if not (window := layer.window):
        return layer.kind
    kind = layer.kind.removesuffix(" pool")
    if window.groups > 1:
        kind = "dw" if window.groups == layer.output_shape[-1] else f"{kind}/{window.groups}"
    dilation = f" d{_once(window.dilation)}" if max(window.dilation) > 1 else ""
    return f"{kind} {sides(window.filter)}{dilation}"


def _once(values: Shape) -> str:
    """Omits repeated values: a padding of 0,3,0,3 is shown as 0,3, and 1,1,1,1 as 1."""
    half = len(values) // 2
    if half and values[:half] == values[half:]:
        return _once(values[:half])
    return ",".join(map(str, values))


def _rounded(count: int) -> str:
    """Formats a count with four significant digits and an SI prefix."""
    for power, prefix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if (scaled := count / 10**power) >= 0.99995:
            return f"{scaled:#.4g} {prefix}"
    return str(count)
