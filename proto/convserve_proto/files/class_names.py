"""A model's class names, from the files in which trainers keep them."""

import json
import re
from pathlib import Path

from convserve_proto.files.errors import DatasetError
from convserve_proto.files.text import lines_of, read_text

_JSON_FORMS = 'Write ["cat", "dog"], {"0": "cat", "1": "dog"} or {"cat": 0, "dog": 1}.'


def read_class_names(path: Path) -> list[str]:
    """In class order, from lines of text, from JSON, or from the subfolders of an ImageFolder."""
    if path.is_dir():
        return sorted(entry.name for entry in path.glob("[!.]*") if entry.is_dir())
    text = read_text(path)
    if path.suffix.lower() != ".json" and not re.match(r'\s*(\{|\[\s*")', text):
        return lines_of(text, path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{path} is not valid JSON ({error}). {_JSON_FORMS}") from error
    if isinstance(content, dict):
        content = _in_class_order(content.get("id2label", content), path)
    if not isinstance(content, list) or not all(isinstance(name, str | int) for name in content):
        raise DatasetError(f"{path} holds no class names. {_JSON_FORMS}")
    return [str(name) for name in content]


def _in_class_order(table: object, path: Path) -> list[object] | None:
    """Keys are always text, so a map such as {"10": 1} goes from names to numbers."""
    if not isinstance(table, dict):
        return None
    if all(key.isdecimal() and not isinstance(value, int) for key, value in table.items()):
        # ImageNet's class index has a WordNet id before each name.
        pairs = [(n, v[-1] if isinstance(v, list) and v else v) for n, v in table.items()]
    elif all(str(value).isdecimal() for value in table.values()):
        pairs = [(n, name) for name, n in table.items()]
    else:
        return None
    names = {int(n): name for n, name in pairs}
    if gaps := set(range(len(pairs))) - names.keys():
        raise DatasetError(
            f"{path} has no name for class {min(gaps)}. Number the classes from 0, with no gaps."
        )
    return [names[n] for n in range(len(names))]
