"""Building blocks for self-contained HTML reports, which have no scripts and fetch nothing."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # The remaining columns contain numbers, and are right-aligned.


def page(title: str, parts: Iterable[str]) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{style}</style>
<h1>{escape(title)}</h1>
{"".join(parts)}
</html>
"""


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>\n"


def paragraphs(lines: Iterable[str], kind: str = "detail") -> str:
    return "".join(f'<p class="{kind}">{escape(line)}</p>\n' for line in lines)


def side_by_side(figures: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(figures)}</div>\n'


def table(content: Table) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(
            f"<{tag}{' class=text' if n < content.text_columns else ''}>{escape(cell)}"
            for n, cell in enumerate(cells)
        )

    rows = "\n".join([row("th", content.columns), *(row("td", cells) for cells in content.rows)])
    return f'<div class="table"><table>{rows}</table></div>\n'
