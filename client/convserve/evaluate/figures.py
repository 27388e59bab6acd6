"""Computes a report's figures from the answers and the labels."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from convserve.errors import ConvserveError
from convserve.evaluate.report import (
    Change,
    ClassFigures,
    Comparison,
    ConfidenceBin,
    Confusion,
    Evaluation,
    Mistake,
    Threshold,
    Unreadable,
)
from convserve.evaluate.subject import Answer, Answerer, translation
from convserve_proto import statistics
from convserve_proto.files.labelled import ImageSet

_THRESHOLDS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_BINS = 10

Track = Callable[[Sequence[Path], str], Iterable[Path]]


class _Case(NamedTuple):
    path: Path
    truth: int | None
    answer: Answer
    other: Answer  # The same as `answer` if there is no other model.

    @property
    def correct(self) -> bool:
        return self.answer.best == self.truth


def evaluate(
    images: ImageSet,
    truth: Sequence[int] | None,
    subject: Answerer,
    other: Answerer | None,
    track: Track,
) -> Evaluation:
    """Runs each model once on each image. An image that either model can't read is left out."""
    if other:
        translation(other.names, subject.names)  # Refuses incomparable models before they run.
    runs = [
        list(each.answers(track(images.paths, f"Running {each.model.name}")))
        for each in filter(None, (subject, other))
    ]
    cases, unreadable = [], []
    for n, (path, ours, theirs) in enumerate(zip(images.paths, runs[0], runs[-1], strict=True)):
        if isinstance(ours, Answer) and isinstance(theirs, Answer):
            cases.append(_Case(path, truth[n] if truth else None, ours, theirs))
        else:
            error = theirs if isinstance(ours, Answer) else ours
            unreadable.append(Unreadable(str(path), str(error)))
    if not cases:
        raise ConvserveError(f"No image could be read. {unreadable[0].file}: {unreadable[0].error}")

    evaluation = Evaluation(
        model=subject.model,
        data=str(images.place),
        labels_from=str(images.label_file or "subfolders") if truth else None,
        images=len(cases),
        unreadable=unreadable,
        against=_compare(cases, subject.names, other) if other else None,
    )
    return _with_accuracy(evaluation, cases, subject.names) if truth else evaluation


def _with_accuracy(evaluation: Evaluation, cases: list[_Case], names: list[str]) -> Evaluation:
    total = len(cases)
    correct = sum(case.correct for case in cases)
    in_five = sum(case.truth in case.answer.classes for case in cases)
    pairs = Counter((c.truth, c.answer.best) for c in cases if c.truth is not None)
    classes = list(_classes(pairs, names))
    bins = list(_reliability(cases))
    most_common = sorted(pairs.items(), key=lambda item: (-item[1], item[0]))
    return replace(
        evaluation,
        top1=correct / total,
        top1_interval=statistics.share_interval(correct, total),
        top5=in_five / total,
        top5_interval=statistics.share_interval(in_five, total),
        balanced_top1=fmean(each.recall for each in classes if each.recall is not None),
        calibration_error=sum(b.images * abs(b.top1 - b.confidence) for b in bins) / total,
        classes=classes,
        confusions=[Confusion(a, names[a], b, names[b], n) for (a, b), n in most_common if a != b],
        thresholds=[_threshold(cases, confidence) for confidence in _THRESHOLDS],
        reliability=bins,
        mistakes=[
            Mistake(str(path), names[truth], names[answer.best], answer.confidence)
            for path, truth, answer, _ in sorted(cases, key=lambda c: -c.answer.confidence)
            if truth is not None and truth != answer.best
        ],
    )


def _classes(pairs: Counter[tuple[int, int]], names: list[str]) -> Iterator[ClassFigures]:
    images, predicted = Counter[int](), Counter[int]()
    for (truth, best), count in pairs.items():
        images[truth] += count
        predicted[best] += count
    for n in sorted(images.keys() | predicted.keys()):
        correct = pairs[n, n]
        precision, recall = share(correct, predicted[n]), share(correct, images[n])
        yield ClassFigures(n, names[n], images[n], predicted[n], correct, precision, recall)


def _threshold(cases: list[_Case], confidence: float) -> Threshold:
    kept = [case.correct for case in cases if case.answer.confidence >= confidence]
    return Threshold(confidence, len(kept), len(kept) / len(cases), share(sum(kept), len(kept)))


def _reliability(cases: list[_Case]) -> Iterator[ConfidenceBin]:
    bins = defaultdict(list)
    for case in cases:
        bins[math.ceil(case.answer.confidence * _BINS)].append(case)
    for _, members in sorted(bins.items()):
        confidence = fmean(case.answer.confidence for case in members)
        yield ConfidenceBin(len(members), confidence, fmean(case.correct for case in members))


def _compare(cases: list[_Case], names: list[str], other: Answerer) -> Comparison:
    into_ours = translation(other.names, names)
    changed, mended, broken = [], [], []
    for path, truth, ours, theirs in cases:
        if (their_best := into_ours[theirs.best]) != ours.best:
            label = None if truth is None else names[truth]
            changed.append(Change(str(path), label, names[ours.best], other.names[theirs.best]))
            if truth == ours.best:
                mended.append(changed[-1])
            elif truth is not None and truth == their_best:
                broken.append(changed[-1])
    total = len(cases)
    comparison = Comparison(
        model=other.model,
        same_class_names=set(names) == set(other.names),
        agreement=1 - len(changed) / total,
        agreement_interval=statistics.share_interval(total - len(changed), total),
        changed=changed,
    )
    if cases[0].truth is None:
        return comparison
    gained, lost = len(mended), len(broken)
    p_value = statistics.p_value(gained, lost)
    return replace(
        comparison,
        top1=(sum(case.correct for case in cases) - gained + lost) / total,
        mended=mended,
        broken=broken,
        difference=(gained - lost) / total,
        difference_interval=statistics.difference_interval(gained, lost, total),
        p_value=p_value,
        significant=p_value < statistics.SIGNIFICANCE,
    )


def share(count: int, total: int) -> float | None:
    return count / total if total else None
