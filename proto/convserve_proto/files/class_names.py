"""Reads a model's class names from the kinds of file that training tools write."""

import ast
import contextlib
import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path

from convserve_proto.files.cells import as_titles
from convserve_proto.files.errors import DatasetError
from convserve_proto.files.text import lines_of, read_text

# The keys under which configuration files and model metadata store the names.
NAME_KEYS = ("id2label", "names", "label_names", "class_names", "classes", "labels")

_FORMS = 'Write one name on each line, ["cat", "dog"], {"0": "cat", "1": "dog"} or {"cat": 0}.'
_NAME_HEADERS = ("name", "classname", "labelname", "displayname", "label", "class", "category")
_NUMBERED = re.compile(r"([0-9]{1,9})(\s*[:,;=\t]\s*|[.)]\s+|\s+-\s+|\s+)(\S.*)")


def read_class_names(path: Path) -> list[str]:
    """Returns the names in class order. For a folder, they are its subfolders, in sorted order."""
    if path.is_dir():
        return sorted(entry.name for entry in path.glob("[!.]*") if entry.is_dir())
    return parse_class_names(read_text(path), path)


def parse_class_names(text: str, path: Path) -> list[str]:
    suffix = path.suffix.lower()
    as_yaml = rf"^({'|'.join(NAME_KEYS)}):\s*(\[|\{{|$)"
    if suffix in (".yaml", ".yml"):
        return names_in(_yaml(text, path), path)
    if suffix in (".json", ".py") or re.match(r"""\s*(\w+\s*=\s*)?(\{|[\[(]\s*["'])""", text):
        return names_in(_literal(text, path), path)
    if suffix in (".csv", ".tsv") and (names := _from_table(text, path)):
        return names_in(names, path)
    lines = lines_of(text, path)
    if all(line.startswith("- ") for line in lines) or re.search(as_yaml, text, re.MULTILINE):
        return names_in(_yaml(text, path), path)
    return _from_lines(lines, path)


def _yaml(text: str, path: Path) -> object:
    import yaml  # The base install does not include it.

    try:
        return yaml.load(text, yaml.BaseLoader)  # Only strings, so "no" does not become False.
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise DatasetError(f"{path} is not valid YAML ({cause}). {_FORMS}") from error


def _literal(text: str, path: Path) -> object:
    """Parses JSON or a Python literal. It never runs any code."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            match ast.parse(text.strip()).body:
                case [ast.Expr(value) | ast.Assign(value=value)]:
                    return ast.literal_eval(value)
        raise DatasetError(f"{path} is not valid JSON or Python ({error}). {_FORMS}") from error


def names_in(content: object, path: Path) -> list[str]:
    """Accepts a list, a map between numbers and names, or a configuration that contains one."""
    if isinstance(content, dict):
        tables = (content[key] for key in NAME_KEYS if isinstance(content.get(key), dict | list))
        content = next(tables, content)
    if isinstance(content, dict):
        content = _from_map(content, path)
    if not isinstance(content, list | tuple) or not all(isinstance(n, str | int) for n in content):
        raise DatasetError(f"{path} contains no class names. {_FORMS}")
    if "" in content:
        raise DatasetError(f"{path} has an empty name for class {content.index('')}. Fill it in.")
    return [str(name) for name in content]


def _from_map(table: dict[object, object], path: Path) -> list[object] | None:
    """A map such as {"10": 1} goes from names to numbers, because only its values are integers."""
    if all(
        isinstance(key, int) or (str(key).isdecimal() and not isinstance(value, int))
        for key, value in table.items()
    ):
        # ImageNet's class index has a WordNet id before each name.
        pairs = [(n, v[-1] if isinstance(v, list) and v else v) for n, v in table.items()]
    elif all(str(value).isdecimal() for value in table.values()):
        pairs = [(n, name) for name, n in table.items()]
    else:
        return None
    names = {int(str(n)): name for n, name in pairs}
    if gaps := set(range(len(pairs))) - names.keys():
        raise DatasetError(
            f"{path} has no name for class {min(gaps)}. Number the classes from 0, with no gaps."
        )
    return [names[n] for n in range(len(names))]


def _from_table(text: str, path: Path) -> list[str] | None:
    """Returns None unless a header, or a column of row numbers, shows where the names are."""
    for delimiter in "\t;,":
        try:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [[cell.strip() for cell in row] for row in reader]
        except csv.Error as error:
            raise DatasetError(f"{path} is not valid CSV ({error}). {_FORMS}") from error
        # A spreadsheet may have title rows above the header.
        start = next((n for n, row in enumerate(rows[:10]) if row[1:] and _is_header(row)), 0)
        rows = [row for row in rows[start:] if any(row)]
        if len({len(row) for row in rows}) == 1 and (len(rows[0]) > 1 or delimiter == ","):
            break
    else:
        return None
    if len(rows) == 1:
        return rows[0]
    titles = as_titles(rows[0])
    has_header = _is_header(rows[0]) or (
        not any(map(str.isdecimal, rows[0])) and any(map(str.isdecimal, rows[1]))
    )
    columns = list(zip(*rows[has_header:], strict=True))
    numbers = next((column for column in columns if _counts_rows(column)), None)
    others = [n for n, column in enumerate(columns) if column is not numbers] or [0]
    named = [n for title in _NAME_HEADERS for n in others if has_header and titles[n] == title]
    if not (named or numbers):
        return None
    if not numbers:
        lines_of(text, path)  # Raises for a blank row, which could shift the names.
    if not named and len(others) > 1:
        raise DatasetError(
            f"{path} has several columns. Add a header row, with `name` above the class names."
        )
    names = columns[(named or others)[0]]
    return _by_number(numbers, names) if numbers and numbers is not names else list(names)


def _is_header(row: list[str]) -> bool:
    return not any(map(str.isdecimal, row)) and not set(as_titles(row)).isdisjoint(_NAME_HEADERS)


def _from_lines(lines: list[str], path: Path) -> list[str]:
    """Removes leading numbers only if they count the lines, so "10 cents" stays whole."""
    matches = [match.groups() for line in lines if (match := _NUMBERED.fullmatch(line))]
    if not lines or len(matches) < len(lines):
        return lines
    numbers, separators, names = zip(*matches, strict=True)
    # Names rarely repeat, but units do, as in "0 stars", "1 star" and "2 stars".
    if not _counts_rows(numbers) or len(set(names)) < 0.9 * len(names):
        return lines
    if min(map(int, numbers)) == 0 or all(separator.strip(" ") for separator in separators):
        return _by_number(numbers, names)
    if _by_number(numbers, lines) != lines:
        raise DatasetError(
            f"The lines of {path} start with 1 to {len(lines)}, out of order, and those could be "
            'class numbers or parts of the names. Number them from 0, or write ["cat", "dog"].'
        )
    return lines


def _counts_rows(cells: Sequence[str]) -> bool:
    """Whether the cells number the rows from 0 or from 1, in any order."""
    numbers = sorted(int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10)
    return numbers in ([*range(len(cells))], [*range(1, len(cells) + 1)])


def _by_number(numbers: Sequence[str], names: Sequence[str]) -> list[str]:
    return [name for _, name in sorted(zip(map(int, numbers), names, strict=True))]
