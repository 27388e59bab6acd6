"""Finds a model's class names, and whether it is a tagger."""

from collections.abc import Iterable
from typing import Any

ALL_CLASSES = 2**31 - 1  # As top_k.
# A GIF of one pixel. Ranking all classes for it gives their names, even on a server that has no
# ListLabels method, and shows which version of the model answers.
WHITE_DOT = b"GIF87a\1\0\1\0\x80\0\0\xff\xff\xff\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def in_class_order(ranking: Iterable[tuple[int, str]]) -> list[str]:
    return [name for _, name in sorted(ranking)]


def is_tagger(models: Iterable[Any], name: str | None, version: int | None) -> bool:
    """Whether the model that `name` and `version` select from `models` has a sigmoid head."""
    chosen = [m for m in models if name in (None, m.name) and version in (None, m.version)]
    return bool(chosen) and max(chosen, key=lambda m: (m.is_default, m.version)).head == "sigmoid"
