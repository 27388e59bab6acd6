"""How the tester talks to a server. Another protocol needs only another Endpoint."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

_NEARLY = 0.8


class Reply(NamedTuple):
    """An image's best class, and whatever else the protocol tells."""

    best: int
    rivals: tuple[int, ...] = ()  # The classes that are nearly as probable.
    served: tuple[str, int, str, str] | None = None  # Model, version, precision, device.
    batch_size: int = 0
    stages_ms: tuple[float, float, float] = (0, 0, 0)  # Queue, decode, inference.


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


def rivals(ranked: Iterator[tuple[int, float]]) -> tuple[int, ...]:
    _, best = next(ranked)
    return tuple(index for index, _ in takewhile(lambda pair: pair[1] >= _NEARLY * best, ranked))
