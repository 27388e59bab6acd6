"""Checks the server's answers against the images' labels, for top-1 accuracy."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from convserve.bench.endpoint import Endpoint, Failure
from convserve.bench.workload import prepared
from convserve.errors import InvalidImageError
from convserve_proto.files.errors import DatasetError
from convserve_proto.files.labelled import ImageSet

_CALLS_IN_FLIGHT = 8
_Answer = int | frozenset[int]  # A class, or a set of tags.


@dataclass
class AccuracyCheck:
    truth: dict[Path, _Answer] = field(default_factory=dict)  # Empty if no labels fit the model.
    warnings: list[str] = field(default_factory=list)
    _answers: dict[Path, _Answer | None] = field(default_factory=dict)

    @classmethod
    async def of(cls, images: ImageSet, endpoint: Endpoint, tagging: bool, timeout: float) -> Self:
        if not any(images.labels):
            return cls()
        names = await endpoint.class_names(timeout)
        if tagging and not names:
            return cls(warnings=["Top-1 is not checked. Tags need the protocol grpc or http."])
        try:
            classes = images.tags(names) if tagging and names else images.classes(names)
        except DatasetError as error:
            return cls(warnings=[f"Top-1 is not checked. {error}"])
        return cls(dict(zip(images.paths, classes, strict=True)))

    async def classify_all(self, endpoint: Endpoint, pixels: int | None, timeout: float) -> None:
        """Each file is read just before it is sent, so there can be any number of them."""
        paths = iter(self.truth)
        failures: list[str] = []

        async def caller() -> None:
            for path in paths:
                try:
                    found = await send(endpoint.encode([prepared(path, pixels)]), timeout)
                except InvalidImageError as error:
                    found = Failure("INVALID_ARGUMENT", str(error))
                outcome = found if isinstance(found, Failure) else found[0]
                if isinstance(outcome, Failure):
                    failures.append(f"{path}: {outcome.message}")
                    self._answers[path] = None
                else:
                    self._answers[path] = outcome.answer

        async with endpoint.connect() as send:
            await asyncio.gather(*(caller() for _ in range(_CALLS_IN_FLIGHT)))
        if failures:
            self.warnings.append(
                f"{len(failures):,} images got no answer and count as wrong in top-1. For example, "
                f"{failures[0]}"
            )

    def correct(self, under_load: Mapping[Path, _Answer]) -> list[bool]:
        """Whether each answer was correct, for the images sent before or during the run."""
        answers = {**self._answers, **under_load}
        return [answers[path] == truth for path, truth in self.truth.items() if path in answers]
