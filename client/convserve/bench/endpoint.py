"""How the load tester talks to a server. To add a protocol, implement Endpoint."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from convserve_proto import TAG_THRESHOLD

_NEAR_TIE_RATIO = 0.8  # Of the top class's probability.
_NEAR_THRESHOLD = 0.05


class Reply(NamedTuple):
    """An image's top class, and whatever else the protocol reports."""

    best: int
    near_ties: tuple[int, ...] = ()  # The classes that are almost as probable as the top one.
    served: tuple[str, int, str, str] | None = None  # Model, version, precision, device.
    batch_size: int = 0
    stages_ms: tuple[float, float, float] = (0, 0, 0)  # Queue, decode, inference.
    draft: bool = False  # Whether a draft network answered.
    # Set for a sigmoid head. `near_ties` then lists the tags that are near the threshold.
    tags: frozenset[int] | None = None

    @property
    def answer(self) -> int | frozenset[int]:
        return self.best if self.tags is None else self.tags

    def differs_from(self, first: "Reply") -> bool:
        """Rounding depends on the batch size and can swap near ties, so those don't count."""
        if self.tags is None or first.tags is None:
            return self.best != first.best and self.best not in first.near_ties
        return not (self.tags ^ first.tags).issubset(first.near_ties)


class Failure(NamedTuple):
    status: str  # The name of a gRPC status.
    message: str


Outcomes = Sequence[Reply | Failure] | Failure  # One for each image, or the call's failure.
Send = Callable[[bytes, float], Awaitable[Outcomes]]  # Takes an encoded request and a timeout.


class Endpoint(Protocol):
    """An endpoint must be picklable, because each of the tester's processes gets a copy."""

    def encode(self, images: Sequence[bytes]) -> bytes: ...

    def connect(self) -> contextlib.AbstractAsyncContextManager[Send]: ...

    async def class_names(self, timeout: float) -> list[str] | None:
        """Returns None if the protocol does not provide them."""


def reply_of(classes: Sequence[int], probabilities: Sequence[float]) -> Reply:
    """Builds a reply for a protocol that reports only the ranked classes."""
    return Reply(classes[0], near_ties(zip(classes, probabilities, strict=True)))


def with_tags(reply: Reply, scores: Sequence[tuple[int, float]]) -> Reply:
    """Adds a sigmoid head's tags. `scores` must list every class with its probability."""
    near = tuple(index for index, score in scores if abs(score - TAG_THRESHOLD) < _NEAR_THRESHOLD)
    tags = frozenset(index for index, score in scores if score >= TAG_THRESHOLD)
    return reply._replace(near_ties=near, tags=tags)


def near_ties(ranked: Iterator[tuple[int, float]]) -> tuple[int, ...]:
    _, best = next(ranked)
    lowest = _NEAR_TIE_RATIO * best
    return tuple(index for index, _ in takewhile(lambda pair: pair[1] >= lowest, ranked))
