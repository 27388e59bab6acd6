"""Counting one version's answers, so that drift and a bad version show."""

from collections.abc import Iterable, Sequence

import numpy as np

from convserve_models.inference.predictor import PROBABILITIES, Answer
from convserve_proto import TAG_THRESHOLD
from convserve_server.telemetry import metrics
from convserve_server.telemetry.answers import TALLIES

STAGES = ("queue", "decode", "inference")


class ModelCounts:
    def __init__(
        self, name: str, version: int, labels: Sequence[str], head: str, has_draft: bool
    ) -> None:
        self.version, self._labels = (name, str(version)), labels
        self._tagging, self._has_draft, self._tally = (
            head == "sigmoid",
            has_draft,
            TALLIES[self.version],
        )
        # A series that starts at 1 shows no rise.
        metrics.series(metrics.IMAGES, *self.version, "INTERNAL")
        for outcome in ("same", "different") if has_draft else ():
            metrics.series(metrics.DRAFT_AUDITS, *self.version, outcome)

    def failures(self, statuses: Iterable[str]) -> None:
        for status in statuses:
            metrics.series(metrics.IMAGES, *self.version, status).inc()

    def batch(self, answers: Sequence[Answer], stages_ms: Sequence[float], images: bool) -> None:
        series, version = metrics.series, self.version
        series(metrics.IMAGES, *version, "OK").inc(len(answers))
        series(metrics.BATCH_SIZE, *version).observe(len(answers))
        for stage, ms in zip(STAGES, stages_ms, strict=True):
            series(metrics.STAGE_SECONDS, *version, stage).observe(ms / 1e3)
        if self._has_draft and images:
            drafted = sum(answer.draft for answer in answers)
            series(metrics.DRAFT_IMAGES, *version, "answered").inc(drafted)
            series(metrics.DRAFT_IMAGES, *version, "passed_on").inc(len(answers) - drafted)

        labels = (self._labels[index] for index in self._classes(answers))
        self._tally.add([answer.probabilities[0] for answer in answers], labels)

    def audit(self, same: bool) -> None:
        metrics.series(metrics.DRAFT_AUDITS, *self.version, "same" if same else "different").inc()

    def _classes(self, answers: Sequence[Answer]) -> list[int]:
        if not self._tagging:
            return [answer.classes[0] for answer in answers]
        present = answers[0].batch.outputs[PROBABILITIES] >= TAG_THRESHOLD
        return [int(index) for index in np.nonzero(present)[1]]
