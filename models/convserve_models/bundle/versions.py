"""A model's folder of versions: NAME/1/, NAME/2/ and so on, each a bundle."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from convserve_models.bundle import is_bundle


def parse_version(text: str) -> int | None:
    return int(text) if re.fullmatch("0*[1-9][0-9]{0,8}", text) else None


def bundles_in(model: Path) -> dict[int, Path]:
    """Maps each version number to its bundle's folder."""
    folders = subfolders(model) if can_list(model) else []
    return {n: path for path in folders if (n := parse_version(path.name)) and is_bundle(path)}


def no_such_version(name: str, version: int, versions: Iterable[int]) -> str:
    listed = ", ".join(map(str, sorted(versions)))
    return f"{name} has no version {version}. Its versions are: {listed}."


def named(folder: Path) -> Path:
    """Returns a path to the same folder that ends in its name, unlike "." or ".."."""
    return folder.resolve() if folder.name in ("", "..") else folder


def can_list(folder: Path) -> bool:
    """Whether this is a folder that the process may read. A volume's lost+found is often not."""
    return folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.is_dir())
