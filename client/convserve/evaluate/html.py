"""An evaluation as one self-contained HTML page."""

import base64
from collections.abc import Callable, Iterator, Sequence
from html import escape
from pathlib import PurePath

from convserve._pages import Table, heading, page, paragraphs, side_by_side, table
from convserve._pages.charts import line_chart
from convserve.evaluate import text
from convserve.evaluate.matrix import confusion_matrix
from convserve.evaluate.report import Evaluation

_THUMBNAILS, _ROWS = 24, 1000

Thumbnail = Callable[[str], bytes | None]  # Returns a small JPEG of a file, if it can make one.


def html_report(evaluation: Evaluation, thumbnail: Thumbnail) -> str:
    return page(f"Evaluation of {evaluation.model.name}", _parts(evaluation, thumbnail))


def _parts(evaluation: Evaluation, thumbnail: Thumbnail) -> Iterator[str]:
    yield paragraphs([text.subject(evaluation)])
    yield paragraphs(text.headlines(evaluation), "finding")
    yield from map(_section, text.tag_tables(evaluation))
    yield _section(text.unreadable_table(evaluation))
    if against := evaluation.against:
        yield heading(f"Against {against.model}") + paragraphs(text.comparison(against), "finding")
        for title, changes in text.changes(against).items():
            cards = [
                (c.file, f"This model: {c.predicted}", f"Other model: {c.against}") for c in changes
            ]
            yield _gallery(title, cards, thumbnail)
    if evaluation.top1 is None:
        return
    cards = [
        (m.file, f"Predicted: {m.predicted} ({text.percent(m.probability)})", f"Label: {m.label}")
        for m in evaluation.mistakes
    ]
    yield _gallery("The most confident mistakes", cards, thumbnail)
    yield heading("Confusion matrix")
    yield from confusion_matrix(evaluation)
    yield from _confidence(evaluation)
    yield _section(text.confusion_table(evaluation))
    yield _section(text.class_table(evaluation))


def _confidence(evaluation: Evaluation) -> Iterator[str]:
    yield heading("Confidence")
    explanation = (
        "Where the model's line lies above the ideal one, it is correct more often than its "
        f"probabilities say. The mean gap between the two (the expected calibration error) is "
        f"{text.percent(evaluation.calibration_error)}."
    )
    yield paragraphs([explanation])
    found = [(round(100 * b.confidence, 1), round(100 * b.top1, 1)) for b in evaluation.reliability]
    kept = [(t.kept, t.top1) for t in evaluation.thresholds if t.top1 is not None]
    yield side_by_side(
        [
            line_chart(
                "Reliability",
                "confidence, %",
                "top-1, %",
                {"model": found, "ideal": [(0, 0), (100, 100)]},
            ),
            line_chart(
                "Error rate when keeping only confident answers",
                "share of images kept, %",
                "wrong among those kept, %",
                {"model": [(round(100 * x, 1), round(100 - 100 * y, 1)) for x, y in kept]},
            ),
        ]
    )
    yield table(text.threshold_table(evaluation))


def _section(content: Table) -> str:
    if not content.rows:
        return ""
    shown = content._replace(rows=content.rows[:_ROWS])
    return heading(content.title) + _part_of(len(content.rows), _ROWS) + table(shown)


def _gallery(title: str, cards: Sequence[tuple[str, str, str]], thumbnail: Thumbnail) -> str:
    def card(file: str, *lines: str) -> str:
        image = ""
        if jpeg := thumbnail(file):
            image = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
        name = f'<p class="file" title="{escape(file)}">{escape(PurePath(file).name)}</p>'
        return f"<figure>{image}<figcaption>{paragraphs(lines)}{name}</figcaption></figure>"

    if not cards:
        return ""
    figures = "\n".join(card(*each) for each in cards[:_THUMBNAILS])
    return (
        f'{heading(title)}{_part_of(len(cards), _THUMBNAILS)}<div class="gallery">{figures}</div>'
    )


def _part_of(total: int, shown: int) -> str:
    if total <= shown:
        return ""
    return paragraphs([f"These are the first {shown:,} of {total:,}. --json lists them all."])
