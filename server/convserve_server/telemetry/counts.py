"""Counting one version's answers, so that drift and a bad version are visible."""

from collections.abc import Sequence

import numpy as np

from convserve_models.inference.predictor import PROBABILITIES, Answer
from convserve_proto import TAG_THRESHOLD
from convserve_server.telemetry.series import series_of

_MAX_LABELS = 200  # The first that appear get a series each. Common ones appear early.
_OTHER = "(other)"


class ModelCounts:
    def __init__(
        self, name: str, version: int, labels: Sequence[str], head: str, has_draft: bool
    ) -> None:
        self.series = series = series_of(name, version)
        self._labels, self._tagging, self._has_draft = labels, head == "sigmoid", has_draft
        with series.lock:  # Prometheus sees no increase in a series that starts at 1.
            series.images.update(INTERNAL=0)
            if has_draft:
                series.draft_audits.update(same=0, different=0)

    def failures(self, statuses: Sequence[str]) -> None:
        with self.series.lock:
            self.series.images.update(statuses)

    def batch(self, answers: Sequence[Answer], stages_ms: Sequence[float], images: bool) -> None:
        series, classes = self.series, self._classes(answers)
        with series.lock:
            series.images["OK"] += len(answers)
            series.batch_size.observe(len(answers))
            for seconds, ms in zip(series.stage_seconds, stages_ms, strict=True):
                seconds.observe(ms / 1e3)
            if self._has_draft and images:
                drafted = sum(answer.draft for answer in answers)
                series.draft_images.update(answered=drafted, passed_on=len(answers) - drafted)
            for answer in answers:
                series.confidence.observe(answer.probabilities[0])
            predictions = series.predictions
            for index in classes:
                label = self._labels[index]
                named = label in predictions or len(predictions) < _MAX_LABELS
                predictions[label if named else _OTHER] += 1

    def audit(self, same: bool) -> None:
        with self.series.lock:
            self.series.draft_audits["same" if same else "different"] += 1

    def _classes(self, answers: Sequence[Answer]) -> list[int]:
        if not self._tagging:
            return [answer.classes[0] for answer in answers]
        present = answers[0].batch.outputs[PROBABILITIES] >= TAG_THRESHOLD
        return [int(index) for index in np.nonzero(present)[1]]
