"""A model's classes. A ranking of all of them gives their names on a server of any release."""

from collections.abc import Iterable
from typing import Any

ALL_CLASSES = 2**31 - 1
WHITE_DOT = b"GIF87a\1\0\1\0\x80\0\0\xff\xff\xff\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def in_class_order(ranking: Iterable[tuple[int, str]]) -> list[str]:
    return [name for _, name in sorted(ranking)]


def is_tagger(models: Iterable[Any], name: str | None, version: int | None) -> bool:
    """Whether the one of a server's models that these choose has a sigmoid head."""
    chosen = [m for m in models if name in (None, m.name) and version in (None, m.version)]
    return bool(chosen) and max(chosen, key=lambda m: (m.is_default, m.version)).head == "sigmoid"
