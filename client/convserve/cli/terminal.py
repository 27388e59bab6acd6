"""Messages and progress bars, which go to standard error."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from convserve_models.progress import Progress

T = TypeVar("T")


def printable(text: str) -> str:
    """Escapes control characters, so that a file name or a label can't control the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\xa0" else ascii(c)[1:-1] for c in text)


class TerminalProgress(Progress):
    def say(self, message: str) -> None:
        print(printable(message), file=sys.stderr)

    def track(self, items: Sequence[T], description: str) -> Iterator[T]:
        if not sys.stderr.isatty():
            yield from items
            return
        from rich import console, progress

        with progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.MofNCompleteColumn(),
            console=console.Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # Printed lines then go above the bar.
        ) as bar:
            yield from bar.track(items, description=description)
