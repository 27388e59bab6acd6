"""Top-1: the true class of each image, and the answers to hold against it."""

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
class Judge:
    truth: dict[Path, _Answer] = field(default_factory=dict)  # Empty without labels that fit.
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

    async def ask_about_all(self, endpoint: Endpoint, pixels: int | None, timeout: float) -> None:
        """The files are read as they are sent, so there may be any number."""
        paths, failures = iter(self.truth), list[str]()

        async def caller() -> None:
            for path in paths:
                try:
                    found = await send(endpoint.encode([prepared(path, pixels)]), timeout)
                except InvalidImageError as error:
                    found = Failure("INVALID_ARGUMENT", str(error))
                if isinstance(
                    outcome := found if isinstance(found, Failure) else found[0], Failure
                ):
                    failures.append(f"{path}: {outcome.message}")
                self._answers[path] = None if isinstance(outcome, Failure) else outcome.answer

        async with endpoint.connect() as send:
            await asyncio.gather(*(caller() for _ in range(_CALLS_IN_FLIGHT)))
        if failures:
            self.warnings.append(
                f"{len(failures):,} images got no answer, and count as wrong in top-1, as in "
                f"{failures[0]}"
            )

    def marks(self, under_load: Mapping[Path, _Answer]) -> list[bool]:
        """Whether each image was right, for those that have an answer from either source."""
        answers = {**self._answers, **under_load}
        return [answers[path] == truth for path, truth in self.truth.items() if path in answers]
