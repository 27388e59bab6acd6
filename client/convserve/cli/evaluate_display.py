"""What `convserve evaluate` shows in a terminal."""

from collections.abc import Iterable

from rich.cells import cell_len

from convserve._pages import Table
from convserve.cli.terminal import printable
from convserve.evaluate import text
from convserve.evaluate.report import Evaluation


def print_evaluation(evaluation: Evaluation) -> None:
    _print_lines(text.subject(evaluation), text.headlines(evaluation))
    for table in text.tag_tables(evaluation):
        _print_table(table, most=20)
    _print_table(text.class_table(evaluation), most=20)
    _print_table(text.confusion_table(evaluation), most=10)
    _print_table(text.threshold_table(evaluation), most=20)
    if against := evaluation.against:
        print()
        _print_lines(f"Against {against.model}:", text.comparison(against))
        for title, changes in text.changes(against).items():
            _print_table(text.change_table(title, changes), most=10)
    _print_table(text.unreadable_table(evaluation), most=10)


def _print_lines(title: str, lines: Iterable[str]) -> None:
    print(printable(title))
    for line in lines:
        print(f"  {printable(line)}")


def _print_table(table: Table, most: int) -> None:
    if not table.rows:
        return
    rows = [[printable(cell) for cell in row] for row in (table.columns, *table.rows[:most])]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def line(row: list[str]) -> str:
        padded = []
        for n, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell_len(cell))
            padded.append(cell + gap if n < table.text_columns else gap + cell)
        return "  ".join(padded).rstrip()

    part = ""
    if len(table.rows) > most:
        part = f" (the first {most} of {len(table.rows):,}; --json lists them all)"
    print()
    _print_lines(f"{table.title}{part}:", map(line, rows))
