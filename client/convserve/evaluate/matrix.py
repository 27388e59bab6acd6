"""The confusion matrix: a table of counts for a few classes, and a heat map for many."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

from convserve._pages import paragraphs
from convserve.evaluate.report import ClassFigures, Evaluation

_NAMED_CLASSES = 30
_MAP_CELLS = 100  # Along each side. More would be too small to see, so neighbors share a cell.

Counts = Counter[tuple[int, int]]  # Keyed by the true class and the predicted class.


def confusion_matrix(evaluation: Evaluation) -> Iterator[str]:
    classes = evaluation.classes
    counts = Counter({(c.index, c.predicted_index): c.images for c in evaluation.confusions})
    counts.update({(each.index, each.index): each.correct for each in classes if each.correct})
    key = "Rows are true classes, and columns are predictions. Blue is correct, and red is wrong."
    if len(classes) <= _NAMED_CLASSES:
        yield paragraphs([key]) + _named(classes, counts, partial=False)
        return
    if confused := _most_confused(evaluation):
        part = f"These are the {len(confused)} most confused of {len(classes):,} classes."
        yield paragraphs([f"{part} {key}"]) + _named(confused, counts, partial=True)
    yield _map(classes, counts)


def _most_confused(evaluation: Evaluation) -> list[ClassFigures]:
    """Keeps the two classes of a confused pair adjacent, unless one is already listed."""
    chosen: dict[int, None] = {}
    for pair in evaluation.confusions:
        grown = chosen | dict.fromkeys((pair.index, pair.predicted_index))
        if len(grown) > _NAMED_CLASSES:
            break
        chosen = grown
    by_index = {each.index: each for each in evaluation.classes}
    return [by_index[index] for index in chosen]


def _named(classes: Sequence[ClassFigures], counts: Counts, partial: bool) -> str:
    def cell(row: ClassFigures, predicted: str, count: int, right: bool) -> str:
        if not count:
            return "<td>"
        tip = escape(f"{row.label} predicted as {predicted}: {count:,} of {row.images:,}")
        shade = f"--share:{math.sqrt(count / row.images):.2f}"
        return f'<td class={"right" if right else "wrong"} style="{shade}" title="{tip}">{count:,}'

    names = [each.label for each in classes] + ["any other"] * partial
    lines = ["<tr><td>" + "".join(f"<th scope=col><div>{escape(name)}</div>" for name in names)]
    for row in classes:
        found = [counts[row.index, column.index] for column in classes]
        cells = [cell(row, c.label, n, c is row) for c, n in zip(classes, found, strict=True)]
        rest = cell(row, "any other", row.images - sum(found), False) * partial
        lines.append(f"<tr><th scope=row><div>{escape(row.label)}</div>{''.join(cells)}{rest}")
    return f'<div class="table"><table class="matrix">{"".join(lines)}</table></div>\n'


def _map(classes: Sequence[ClassFigures], counts: Counts) -> str:
    step = math.ceil(len(classes) / _MAP_CELLS)
    side = math.ceil(len(classes) / step)
    places = {each.index: n for n, each in enumerate(classes)}
    right, wrong = Counts(), Counts()
    for (truth, predicted), count in counts.items():
        cell = places[truth] // step, places[predicted] // step
        (right if truth == predicted else wrong)[cell] += count

    def span(cell: int) -> str:
        first, *others = classes[cell * step : (cell + 1) * step]
        return f"{first.label} to {others[-1].label}" if others else first.label

    def squares() -> Iterator[str]:
        most = max(wrong.values(), default=1)
        for row, column in sorted(right.keys() | wrong.keys()):
            good, bad = right[row, column], wrong[row, column]
            kind, share = ("right", good / (good + bad)) if good > bad else ("wrong", bad / most)
            tip = f"True: {span(row)}\nPredicted: {span(column)}\n{good:,} correct, {bad:,} wrong"
            yield (
                f"<rect class={kind} x={column} y={row} width=1 height=1 "
                f'opacity="{0.35 + 0.65 * share:.2f}"><title>{escape(tip)}</title></rect>'
            )

    hint = paragraphs(["Hover over a cell to see its classes."])
    shared = f", with {step} neighboring classes in each cell" if step > 1 else ""
    return (
        f'<figure class="map"><figcaption>All {len(classes):,} classes in order{shared}'
        f'</figcaption><svg viewBox="0 0 {side} {side}" role="img" aria-label="Confusion map">'
        f"{''.join(squares())}</svg>{hint}</figure>\n"
    )
