"""Progress reporting for long-running jobs."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Discards all reports. Subclasses print or log them."""

    def say(self, message: str) -> None:
        """Reports a step or a finding."""

    def track(self, items: Sequence[T], description: str) -> Iterable[T]:
        """Yields the items, and reports how many have been consumed."""
        return items


class PrintedProgress(Progress):
    def say(self, message: str) -> None:
        print(message, file=sys.stderr)
