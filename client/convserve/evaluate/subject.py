"""A model under evaluation, on a server or in this process, and its answers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from convserve.classes import ALL_CLASSES, WHITE_DOT, in_class_order
from convserve.client import Client
from convserve.errors import ConvserveError, InvalidImageError, ModelNotFoundError
from convserve.evaluate.report import Ran
from convserve.local import LocalModel
from convserve.results import Prediction


class Verdict(NamedTuple):
    classes: tuple[int, ...]  # The best five.
    confidence: float

    @property
    def best(self) -> int:
        return self.classes[0]


class Judged(Protocol):
    ran: Ran
    names: list[str]

    def verdicts(self, paths: Iterable[Path]) -> Iterator[Verdict | InvalidImageError]: ...


class Subject:
    """It keeps to the version that answered first, whatever a server loads meanwhile."""

    def __init__(
        self,
        classifier: Client | LocalModel,
        model: str | None,
        version: int | None,
        timeout: float,
    ) -> None:
        self._classifier, self._timeout = classifier, timeout
        first = classifier.classify(
            WHITE_DOT, model, version=version, top_k=ALL_CLASSES, timeout=timeout
        )
        key = first.model, first.version
        listed = {(m.name, m.version): m for m in classifier.list_models(timeout=timeout)}
        if not (info := listed.get(key)):
            raise ModelNotFoundError(f"{first.model} v{first.version} was unloaded. Try again.")
        self.ran = Ran(*key, first.precision, first.device, info.draft, info.head)
        self.names = in_class_order((p.index, p.label) for p in first.predictions)

    def verdicts(self, paths: Iterable[Path]) -> Iterator[Verdict | InvalidImageError]:
        for ranked in self.rankings(paths, top_k=5):
            if isinstance(ranked, InvalidImageError):
                yield ranked
            else:
                yield Verdict(tuple(p.index for p in ranked), ranked[0].probability)

    def rankings(
        self, paths: Iterable[Path], top_k: int
    ) -> Iterator[list[Prediction] | InvalidImageError]:
        outcomes = self._classifier.classify_many(
            paths,
            self.ran.name,
            version=self.ran.version,
            top_k=top_k,
            timeout=self._timeout,
            return_exceptions=True,
        )
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                if isinstance(outcome, InvalidImageError):
                    yield InvalidImageError(str(outcome))  # Its traceback may hold the picture.
                elif isinstance(outcome, ConvserveError):
                    raise outcome
                else:
                    yield outcome.predictions


def translation(theirs: Sequence[str], ours: Sequence[str]) -> list[int | None]:
    """For each of another model's classes, which of ours it is.

    Classes go by number unless the names show another order, since two sources may word the same
    classes differently.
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
