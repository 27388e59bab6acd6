"""How long jobs tell their caller what they are doing."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Says nothing. The command line's subclass prints."""

    def say(self, message: str) -> None:
        """Reports a step or a finding."""

    def track(self, items: Sequence[T], description: str) -> Iterable[T]:
        """Yields the items, following how many have been taken."""
        return items


class PrintedProgress(Progress):
    def say(self, message: str) -> None:
        print(message, file=sys.stderr)
