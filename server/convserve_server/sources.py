"""From the arguments of `convserve serve` to the bundles that they stand for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from convserve_models.bundle import is_bundle, read_manifest
from convserve_models.manifest import NAME_PATTERN, NAME_RULE
from convserve_models.zoo import ZOO
from convserve_server.errors import ServeError
from convserve_server.zoo_cache import cached_bundle

_VERSION = re.compile("0*[1-9][0-9]{0,8}")

Key = tuple[str, int]  # A model's name and version.


class Source(NamedTuple):
    name: str
    version: int
    folder: Path
    watched: bool


@dataclass
class Scan:
    """A watched folder here may not be a bundle yet, or any more."""

    sources: dict[Key, Source] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def add(self, source: Source) -> None:
        other = self.sources.setdefault((source.name, source.version), source)
        if other != source and not other.folder.samefile(source.folder):
            self.problems.append(
                f"{other.folder} and {source.folder} are both version {source.version} of "
                f"{source.name}. Export one with another --name, or lay them out as NAME/VERSION/."
            )

    def add_versions(self, model: Path) -> None:
        if is_bundle(model):
            self.problems.append(f"{model} is a bundle with no version. Move it to {model}/1.")
        for path in _subfolders(model):
            if _VERSION.fullmatch(path.name) and re.match(NAME_PATTERN, model.name):
                self.add(Source(model.name, int(path.name), path, watched=True))
            elif _VERSION.fullmatch(path.name) and is_bundle(path):
                self.problems.append(f"Rename {model}: it names a model. {NAME_RULE}")
            elif is_bundle(path):
                self.problems.append(
                    f"{path} is a bundle, but its name is not a version from 1 to 999999999. "
                    "Serve it by its own path, or lay the folder out as NAME/VERSION/."
                )


@dataclass
class Places:
    fixed: list[Source] = field(default_factory=list)  # Lone bundles, and the zoo's.
    models: list[Path] = field(default_factory=list)  # Folders of VERSION/.
    repositories: list[Path] = field(default_factory=list)  # Folders of NAME/VERSION/.

    def scan(self) -> Scan:
        """Raises OSError if one of the folders can't be listed."""
        scan = Scan()
        for source in self.fixed:
            scan.add(source)
        in_repositories = [path for root in self.repositories for path in _subfolders(root)]
        for model in self.models + [path for path in in_repositories if _can_list(path)]:
            scan.add_versions(model)
        return scan


async def find_places(arguments: Sequence[str]) -> Places:
    """A folder that holds bundles wins over a zoo model of the same name."""
    places, from_zoo = Places(), []
    for argument in arguments:
        folder = Path(argument)
        if is_bundle(folder):
            places.fixed.append(Source(read_manifest(folder).name, 1, folder, watched=False))
        elif _holds_bundles(folder):
            places.models.append(folder.resolve() if folder.name in ("", "..") else folder)
        elif _can_list(folder) and any(map(_holds_bundles, _subfolders(folder))):
            places.repositories.append(folder)
        elif argument in ZOO:
            from_zoo.append(argument)
        else:
            raise ServeError(
                f"{argument!r} is not a zoo model ({', '.join(ZOO)}), a bundle from `convserve "
                "export`, or a folder of bundles laid out as NAME/VERSION/."
            )
    for name in from_zoo:
        places.fixed.append(Source(name, 1, await cached_bundle(ZOO[name]), watched=False))
    return places


def _holds_bundles(folder: Path) -> bool:
    return _can_list(folder) and any(map(is_bundle, _subfolders(folder)))


def _can_list(folder: Path) -> bool:
    """Not so a volume's lost+found."""
    return folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.is_dir())
