"""What `convserve bench` shows in a terminal."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from convserve.bench import Report, Status, text
from convserve.cli.terminal import printable


@contextlib.contextmanager
def status_line(duration: float) -> Iterator[Callable[[Status], None]]:
    """The line is redrawn only when the counts arrive, as drawing takes CPU from the tester."""
    console = Console(stderr=True)
    columns = "{task.description}", progress.BarColumn(20), "{task.fields[counts]}"
    with progress.Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("Connecting", total=duration, counts="")

        def show(status: Status) -> None:
            seconds = min(status.seconds, duration)
            counts = "warming up"
            if seconds > 0:
                counts = (
                    f"{text.number(status.images / seconds)} images/s, {status.errors:,} errors"
                )
            done = max(seconds, 0)
            bar.update(
                task, description=str(status.load), completed=done, counts=counts, refresh=True
            )

        yield show


def print_table(reports: Sequence[Report], headline: Report) -> None:
    first, *others = text.COLUMNS
    columns = (Column(name, justify="right") for name in others)
    table = Table(first, *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for report in reports:
        table.add_row(*text.cells(report))
    print(printable(text.title(reports)))
    Console(width=120).print(table)
    print(f"At {headline.load}:")
    for line in text.details(headline):
        print(f"  {line}")
    for report in reports:
        for line in text.problems(report):
            print(printable(f"Warning at {report.load}: {line}"))
