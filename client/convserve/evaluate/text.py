"""The text and tables of an evaluation, which the terminal and the HTML page share."""

from collections.abc import Iterator, Sequence

from convserve._pages import Table
from convserve.evaluate.report import Change, Comparison, Evaluation
from convserve_proto.statistics import Interval


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _with_interval(share: float | None, interval: Interval) -> str:
    return f"{percent(share)} (95% interval: {percent(interval[0])} to {percent(interval[1])})"


def subject(evaluation: Evaluation) -> str:
    origin = evaluation.labels_from
    labels = f"labels from {origin}" if origin else "no labels"
    return (
        f"{evaluation.model} on {evaluation.images:,} images in {evaluation.data}, with {labels}."
    )


def headlines(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.top1_interval and evaluation.tags:
        yield f"Mean average precision: {percent(evaluation.mean_average_precision)}"
        yield f"All tags correct: {_with_interval(evaluation.top1, evaluation.top1_interval)}"
        yield "Below, a class is a combination of tags, and top-1 means that all tags are correct."
    elif evaluation.top1_interval and evaluation.top5_interval:
        yield f"Top-1: {_with_interval(evaluation.top1, evaluation.top1_interval)}"
        yield f"Top-5: {_with_interval(evaluation.top5, evaluation.top5_interval)}"
        yield f"Top-1 with every class weighted equally: {percent(evaluation.balanced_top1)}"


def comparison(against: Comparison) -> Iterator[str]:
    yield f"Same answer: {_with_interval(against.agreement, against.agreement_interval)}"
    if against.difference is not None and against.difference_interval:
        low, high = (f"{100 * end:+.1f}" for end in against.difference_interval)
        yield (
            f"Top-1 is {100 * against.difference:+.1f} points from that model's "
            f"{percent(against.top1)} (95% interval: {low} to {high})"
        )
        yield (
            f"Only this model is correct on {len(against.mended):,} of the images, and only the "
            f"other on {len(against.broken):,}."
        )
        verdict = "The difference is not statistically significant"
        if against.significant:
            verdict = (
                f"This model is significantly {'better' if against.difference > 0 else 'worse'}"
            )
        yield f"{verdict} (McNemar's test, p = {against.p_value:.2g})."
    if not against.same_class_names:
        yield "The two models' class names differ."


def changes(against: Comparison) -> dict[str, list[Change]]:
    if against.top1 is None:
        return {"Different answers": against.changed}
    return {
        "Only the other model is correct": against.broken,
        "Only this model is correct": against.mended,
    }


def change_table(title: str, rows: Sequence[Change]) -> Table:
    cells = [(row.file, row.predicted, row.against) for row in rows]
    return Table(title, ("File", "This model", "Other model"), cells, text_columns=3)


def tag_tables(evaluation: Evaluation) -> tuple[Table, Table]:
    tags = [
        (t.label, f"{t.images:,}", *map(percent, (t.precision, t.recall, t.average_precision)))
        for t in sorted(evaluation.tags, key=lambda t: t.correct - t.images)
    ]
    thresholds = [
        (f"{t.threshold:.0%}", percent(t.precision), percent(t.recall))
        for t in evaluation.tag_thresholds
    ]
    columns = "Tag", "Images", "Precision", "Recall", "Average precision"
    return (
        Table("Tags, most often missed first", columns, tags),
        Table("All tags, by threshold", ("Threshold", "Precision", "Recall"), thresholds),
    )


def class_table(evaluation: Evaluation) -> Table:
    missed_first = sorted(
        evaluation.classes, key=lambda c: (c.correct - c.images, c.correct - c.predicted)
    )
    rows = [
        (c.label, f"{c.images:,}", f"{c.predicted:,}", percent(c.precision), percent(c.recall))
        for c in missed_first
    ]
    columns = "Class", "Images", "Predicted", "Precision", "Recall"
    return Table("Classes, most often missed first", columns, rows)


def confusion_table(evaluation: Evaluation) -> Table:
    rows = [(c.label, c.predicted, f"{c.images:,}") for c in evaluation.confusions]
    return Table("Most often confused", ("Class", "Predicted as", "Images"), rows, text_columns=2)


def threshold_table(evaluation: Evaluation) -> Table:
    rows = [
        (f"{t.confidence:.0%}", f"{t.images:,}", percent(t.kept), percent(t.top1))
        for t in evaluation.thresholds
    ]
    columns = "Confidence of at least", "Images", "Share kept", "Top-1"
    return Table("Keeping only confident answers", columns, rows)


def unreadable_table(evaluation: Evaluation) -> Table:
    rows = [(each.file, each.error) for each in evaluation.unreadable]
    return Table(
        "Unreadable images, which are not counted", ("File", "Error"), rows, text_columns=2
    )
