"""A model under evaluation, on a server or in this process, and its answers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from convserve.classes import ALL_CLASSES, WHITE_DOT, in_class_order
from convserve.client import Client
from convserve.errors import ConvserveError, InvalidImageError, ModelNotFoundError
from convserve.evaluate.report import EvaluatedModel
from convserve.local import LocalModel
from convserve.results import Prediction


class Answer(NamedTuple):
    classes: tuple[int, ...]  # The top five, most probable first.
    confidence: float

    @property
    def best(self) -> int:
        return self.classes[0]


class Answerer(Protocol):
    model: EvaluatedModel
    names: list[str]

    def answers(self, paths: Iterable[Path]) -> Iterator[Answer | InvalidImageError]: ...


class Subject:
    """It keeps using the version that answered first, even if the server's default changes."""

    def __init__(
        self,
        classifier: Client | LocalModel,
        model: str | None,
        version: int | None,
        timeout: float,
    ) -> None:
        self._classifier = classifier
        self._timeout = timeout
        first = classifier.classify(
            WHITE_DOT, model, version=version, top_k=ALL_CLASSES, timeout=timeout
        )
        key = first.model, first.version
        listed = {(m.name, m.version): m for m in classifier.list_models(timeout=timeout)}
        if not (info := listed.get(key)):
            raise ModelNotFoundError(f"{first.model} v{first.version} was unloaded. Try again.")
        self.model = EvaluatedModel(*key, first.precision, first.device, info.draft, info.head)
        self.names = in_class_order((p.index, p.label) for p in first.predictions)

    def answers(self, paths: Iterable[Path]) -> Iterator[Answer | InvalidImageError]:
        for ranked in self.rankings(paths, top_k=5):
            if isinstance(ranked, InvalidImageError):
                yield ranked
            else:
                yield Answer(tuple(p.index for p in ranked), ranked[0].probability)

    def rankings(
        self, paths: Iterable[Path], top_k: int
    ) -> Iterator[list[Prediction] | InvalidImageError]:
        outcomes = self._classifier.classify_many(
            paths,
            self.model.name,
            version=self.model.version,
            top_k=top_k,
            timeout=self._timeout,
            return_exceptions=True,
        )
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                if isinstance(outcome, InvalidImageError):
                    yield InvalidImageError(str(outcome))  # A traceback could keep the image alive.
                elif isinstance(outcome, ConvserveError):
                    raise outcome
                else:
                    yield outcome.predictions


def translation(theirs: Sequence[str], ours: Sequence[str]) -> list[int | None]:
    """Maps each of another model's classes to the number of ours, or to None if we lack it.

    Classes are matched by number, because two sources may name the same class differently. They
    are matched by name only if the counts differ or the names show a different order.
    """
    indices = {name: n for n, name in enumerate(ours)}
    if len(theirs) == len(ours) and all(
        name == own or name not in indices for name, own in zip(theirs, ours, strict=True)
    ):
        return list(range(len(ours)))
    if indices.keys().isdisjoint(theirs):
        raise ConvserveError(
            f"The two models can't be compared: one has {len(ours)} classes and the other "
            f"{len(theirs)}, with no name in common. Export them with the same --labels."
        )
    return [indices.get(name) for name in theirs]
