"""Evaluates a model with a sigmoid head, which gives each image any number of tags."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from convserve.classes import ALL_CLASSES
from convserve.errors import ConvserveError, InvalidImageError
from convserve.evaluate import figures
from convserve.evaluate.report import Evaluation, TagFigures, TagThreshold
from convserve.evaluate.subject import Answer, Subject
from convserve_proto import TAG_THRESHOLD
from convserve_proto.files.labelled import ImageSet

_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

_Marks = list[tuple[float, bool]]  # For each image, a tag's probability and its true presence.


class _Combinations:
    """Numbers each set of tags when it first appears, so that it can be evaluated as a class."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._numbers: dict[frozenset[str], int] = {}

    def number(self, tags: Iterable[str]) -> int:
        if (key := frozenset(tags)) not in self._numbers:
            self._numbers[key] = len(self.names)
            self.names.append("; ".join(sorted(key)) or "(no tag)")
        return self._numbers[key]


class _Tagger:
    """Presents a tagger as a classifier whose classes are combinations of tags."""

    def __init__(self, subject: Subject, combinations: _Combinations) -> None:
        self._subject = subject
        self._combinations = combinations
        self.model = subject.model
        self.names = combinations.names
        self.scores: dict[Path, Sequence[float]] = {}

    def answers(self, paths: Iterable[Path]) -> Iterator[Answer | InvalidImageError]:
        """An answer's confidence is that of its least certain tag."""
        sent, kept = itertools.tee(paths)
        for ranking, path in zip(self._subject.rankings(sent, ALL_CLASSES), kept, strict=True):
            if isinstance(ranking, InvalidImageError):
                yield ranking
                continue
            scores = array("f", (p.probability for p in sorted(ranking, key=lambda p: p.index)))
            self.scores[path] = scores
            tags = (p.label for p in ranking if p.probability >= TAG_THRESHOLD)
            yield Answer((self._combinations.number(tags),), min(max(p, 1 - p) for p in scores))


def evaluate(
    images: ImageSet,
    truth: Sequence[frozenset[int]] | None,
    subject: Subject,
    other: Subject | None,
    track: figures.Track,
) -> Evaluation:
    if other and set(other.names) != set(subject.names):
        raise ConvserveError("The two models' tags differ. Export them with the same --labels.")
    combinations = _Combinations()
    ours = _Tagger(subject, combinations)
    theirs = _Tagger(other, combinations) if other else None
    classes = [combinations.number(subject.names[n] for n in tags) for tags in truth or ()]
    evaluation = figures.evaluate(images, classes or None, ours, theirs, track)
    if not truth:
        return evaluation

    unreadable = {each.file for each in evaluation.unreadable}
    cases = [
        (ours.scores[path], tags)
        for path, tags in zip(images.paths, truth, strict=True)
        if str(path) not in unreadable
    ]
    per_tag = []
    totals = {threshold: [0, 0, 0] for threshold in _THRESHOLDS}  # Sums of `_counts` over the tags.
    for n, name in enumerate(subject.names):
        marks = [(scores[n], n in tags) for scores, tags in cases]
        present, predicted, correct = _counts(marks, TAG_THRESHOLD)
        rates = figures.share(correct, predicted), figures.share(correct, present)
        per_tag.append(
            TagFigures(n, name, present, predicted, correct, *rates, _average_precision(marks))
        )
        for threshold, total in totals.items():
            total[:] = map(sum, zip(total, _counts(marks, threshold), strict=True))
    averages = [tag.average_precision for tag in per_tag if tag.average_precision is not None]
    return replace(
        evaluation,
        top5=None,
        top5_interval=None,
        mean_average_precision=fmean(averages) if averages else None,
        tags=per_tag,
        tag_thresholds=[
            TagThreshold(
                threshold, figures.share(correct, predicted), figures.share(correct, present)
            )
            for threshold, (present, predicted, correct) in totals.items()
        ],
    )


def _counts(marks: _Marks, threshold: float) -> tuple[int, int, int]:
    """Counts the images in which the tag is present, in which it is predicted, and both."""
    predicted = [present for score, present in marks if score >= threshold]
    return sum(present for _, present in marks), len(predicted), sum(predicted)


def _average_precision(marks: _Marks) -> float | None:
    """The precision at each distinct score, weighted by the recall that it adds."""
    seen = found = 0
    total = 0.0
    for _, tied in itertools.groupby(sorted(marks, reverse=True), key=lambda mark: mark[0]):
        hits = [present for _, present in tied]
        seen, found = seen + len(hits), found + sum(hits)
        total += sum(hits) * found / seen
    return total / found if found else None
