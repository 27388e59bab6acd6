"""Charts as inline SVG and HTML, so that a report needs no script and no network."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 380, 250  # About a phone's width, so that its text is not scaled down there.
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, _WIDTH - 18, 18, _HEIGHT - 44
_NOTE_WIDTH = 100
_COLORS = 8  # The style sheet has classes c0 to c7.


def line_chart(
    title: str,
    x_title: str,
    y_title: str,
    series: Mapping[str, Points],
    x_names: Sequence[str] | None = None,
    point_names: Sequence[str] = (),
) -> str:
    """Both axes start at zero. `x_names` labels the positions 0, 1, 2 and so on.

    `point_names` are written beside the points of the last series.
    """
    points = [point for line in series.values() for point in line]
    y_ticks = _ticks(max((y for _, y in points), default=0))
    x_ticks = _ticks(max((x for x, _ in points), default=0))
    if x_names:
        x_ticks = dict(enumerate(x_names))

    def across(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / max(x_ticks), 1)

    def down(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * y / max(y_ticks), 1)

    def shapes() -> Iterator[str]:
        for y, name in y_ticks.items():
            yield f'<path class="grid" d="M{_LEFT} {down(y)}H{_RIGHT}"/>'
            yield f'<text x="{_LEFT - 6}" y="{down(y) + 4}" text-anchor="end">{name}</text>'
        for x, name in x_ticks.items():
            yield f'<text x="{across(x)}" y="{_BOTTOM + 17}">{escape(name)}</text>'
        yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}">{escape(x_title)}</text>'
        yield f'<text transform="translate(12 {_BOTTOM / 2}) rotate(-90)">{escape(y_title)}</text>'
        for n, (name, line) in enumerate(series.items()):
            path = " ".join(f"{across(x)},{down(y)}" for x, y in line)
            yield f'<g class="c{n % _COLORS}"><polyline points="{path}"/>'
            for x, y in line:
                tip = escape(f"{name}: {y:g} at {x_names[int(x)] if x_names else f'{x:g}'}")
                yield f'<circle cx="{across(x)}" cy="{down(y)}" r="2.5">'
                yield f"<title>{tip}</title></circle>"
            yield "</g>"
        for name, (x, y) in zip(point_names, [[], *series.values()][-1], strict=False):
            anchor, side = ("end", -6) if across(x) > _LEFT + _NOTE_WIDTH else ("start", 6)
            place = f'x="{across(x) + side}" y="{down(y) - 5}" text-anchor="{anchor}"'
            yield f'<text class="note" {place}>{escape(name)}</text>'

    legend = "".join(
        f'<span><b class="c{n % _COLORS}">●</b> {escape(name)}</span>'
        for n, name in enumerate(series)
    )
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}" '
        f'text-anchor="middle">{"".join(shapes())}</svg><p class="legend">{legend}</p></figure>'
    )


def share_bars(
    bars: Sequence[tuple[str, Mapping[str, float]]], unit: str, meanings: Mapping[str, str]
) -> str:
    """Draws a full-width bar for each title, split into the parts that `meanings` describes."""

    def bar(title: str, parts: Mapping[str, float]) -> str:
        total = sum(max(value, 0) for value in parts.values()) or 1
        pieces = "".join(
            f'<i class="c{n}" style="width: {max(parts[name], 0) / total:.2%}" '
            f'title="{escape(name)}: {parts[name]:g} {unit}"></i>'
            for n, name in enumerate(meanings)
        )
        return f'<p>{escape(title)}</p><div class="bar">{pieces}</div>'

    legend = "".join(
        f'<p><b class="c{n}">●</b> <b>{escape(name)}</b>: {escape(meaning)}</p>'
        for n, (name, meaning) in enumerate(meanings.items())
    )
    return f"<figure>{''.join(bar(*each) for each in bars)}{legend}</figure>"


def _ticks(highest: float) -> dict[float, str]:
    """Returns labeled ticks at round numbers, from zero to at least `highest`."""
    highest = highest or 1
    decade = 10 ** math.floor(math.log10(highest / 5))
    step = next(size * decade for size in (1, 2, 5, 10) if size * decade * 5 >= highest)
    return {n * step: f"{n * step:,g}" for n in range(math.ceil(highest / step) + 1)}
