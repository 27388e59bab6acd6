"""How the tester talks to a server. Another protocol needs only another Endpoint."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from convserve_proto import TAG_THRESHOLD

_NEARLY = 0.8
_NEARLY_PRESENT = 0.05


class Reply(NamedTuple):
    """An image's best class, and whatever else the protocol tells."""

    best: int
    rivals: tuple[int, ...] = ()  # The classes that are nearly as probable.
    served: tuple[str, int, str, str] | None = None  # Model, version, precision, device.
    batch_size: int = 0
    stages_ms: tuple[float, float, float] = (0, 0, 0)  # Queue, decode, inference.
    # From a sigmoid head. Its `rivals` are then the tags that are near the threshold.
    tags: frozenset[int] | None = None

    @property
    def answer(self) -> int | frozenset[int]:
        return self.best if self.tags is None else self.tags

    def differs_from(self, first: "Reply") -> bool:
        """Rounding differs with the batch size, and may swap classes that are nearly level."""
        if self.tags is None or first.tags is None:
            return self.best != first.best and self.best not in first.rivals
        return not (self.tags ^ first.tags).issubset(first.rivals)


class Failure(NamedTuple):
    status: str  # A gRPC status's name.
    message: str


Outcomes = Sequence[Reply | Failure] | Failure  # One for each image, or the call's failure.
Send = Callable[[bytes, float], Awaitable[Outcomes]]  # Takes an encoded request and a timeout.


class Endpoint(Protocol):
    """It is pickled for each of the tester's processes."""

    def encode(self, images: Sequence[bytes]) -> bytes: ...

    def connect(self) -> contextlib.AbstractAsyncContextManager[Send]: ...

    async def class_names(self, timeout: float) -> list[str] | None:
        """None where the protocol does not tell them."""


def reply_of(classes: Sequence[int], probabilities: Sequence[float]) -> Reply:
    """For a protocol that tells no more than the ranked classes."""
    return Reply(classes[0], rivals(zip(classes, probabilities, strict=True)))


def with_tags(reply: Reply, scores: Sequence[tuple[int, float]]) -> Reply:
    """`scores` has every class of a sigmoid head, with its probability."""
    near = tuple(index for index, score in scores if abs(score - TAG_THRESHOLD) < _NEARLY_PRESENT)
    tags = frozenset(index for index, score in scores if score >= TAG_THRESHOLD)
    return reply._replace(rivals=near, tags=tags)


def rivals(ranked: Iterator[tuple[int, float]]) -> tuple[int, ...]:
    _, best = next(ranked)
    return tuple(index for index, _ in takewhile(lambda pair: pair[1] >= _NEARLY * best, ranked))
