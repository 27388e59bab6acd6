"""Checking a sample of a draft's answers, since real images differ from export's test images."""

import logging
import random
from collections.abc import Iterable
from typing import NamedTuple

from convserve_models.inference.batcher import Batcher, Lane
from convserve_models.inference.draft import DraftedPredictor
from convserve_models.inference.predictor import Answer
from convserve_server.repository.model import Input, Outcome, Served

log = logging.getLogger(__name__)

_MAX_WAITING = 4  # They hold their images, outside the queue's bound.


class _Sample(NamedTuple):
    image: Input
    served: Served


class Auditor:
    """The main network runs the samples in a lane of their own, which no caller waits for."""

    def __init__(self, batcher: Batcher, share: float) -> None:
        self._batcher, self._share = batcher, share
        self._lane = Lane(_audit, max_batch=1, max_workers=1)

    def consider(self, answered: Iterable[tuple[Input, Outcome]]) -> None:
        for image, outcome in answered:
            if (
                isinstance(outcome, Served)
                and outcome.answer.draft
                and random.random() < self._share
                and len(self._lane.waiting) < _MAX_WAITING
            ):
                self._batcher.submit(self._lane, [_Sample(image, outcome)])


def _audit(samples: list[_Sample], alone: bool) -> None:
    ((image, (model, drafted, *_)),) = samples
    assert isinstance(model.predictor, DraftedPredictor)
    try:
        (real,) = model.predictor.real.predict([image], [1])
    except Exception:
        log.exception("Checking %s's draft failed.", model.name, extra={"model": model.name})
        return
    if isinstance(real, Answer):
        model.counts.audit(model.predictor.head.agreement(drafted.outputs, real.outputs)[0])
