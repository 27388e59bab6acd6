"""From the arguments of `convserve serve` to the bundles that they stand for."""

import logging
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from convserve_models.bundle import is_bundle, read_manifest
from convserve_models.bundle.manifest import NAME_PATTERN, NAME_RULE
from convserve_models.bundle.versions import can_list, holds_bundles, named, subfolders, version_of
from convserve_models.progress import Progress
from convserve_models.zoo import ZOO
from convserve_models.zoo.cache import cached_bundle
from convserve_server.errors import ServeError

log = logging.getLogger(__name__)

Key = tuple[str, int]  # A model's name and version.


class VersionFolder(NamedTuple):
    name: str
    version: int
    folder: Path
    watched: bool


@dataclass
class Scan:
    """A watched folder here may not be a bundle yet, or any more."""

    versions: dict[Key, VersionFolder] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def add(self, found: VersionFolder) -> None:
        other = self.versions.setdefault((found.name, found.version), found)
        if other != found and not other.folder.samefile(found.folder):
            self.problems.append(
                f"{other.folder} and {found.folder} are both version {found.version} of "
                f"{found.name}. Export one with another --name, or lay them out as NAME/VERSION/."
            )

    def add_versions(self, model: Path) -> None:
        if is_bundle(model):
            self.problems.append(f"{model} is a bundle with no version. Move it to {model}/1.")
        for path in subfolders(model):
            if (version := version_of(path)) and re.match(NAME_PATTERN, model.name):
                self.add(VersionFolder(model.name, version, path, watched=True))
            elif version and is_bundle(path):
                self.problems.append(f"Rename {model}: it names a model. {NAME_RULE}")
            elif is_bundle(path):
                self.problems.append(
                    f"{path} is a bundle, but its name is not a version from 1 to 999999999. "
                    "Serve it by its own path, or lay the folder out as NAME/VERSION/."
                )


@dataclass
class Places:
    fixed: list[VersionFolder] = field(default_factory=list)  # Lone bundles, and the zoo's.
    models: list[Path] = field(default_factory=list)  # Folders of VERSION/.
    repositories: list[Path] = field(default_factory=list)  # Folders of NAME/VERSION/.

    def scan(self) -> Scan:
        """Raises OSError if one of the folders can't be listed."""
        scan = Scan()
        for found in self.fixed:
            scan.add(found)
        in_repositories = [path for root in self.repositories for path in subfolders(root)]
        for model in self.models + [path for path in in_repositories if can_list(path)]:
            scan.add_versions(model)
        return scan


class _Logged(Progress):
    def say(self, message: str) -> None:
        log.info("%s", message)


def find_places(arguments: Sequence[str], stop: threading.Event) -> Places:
    """A folder that holds bundles wins over a zoo model of the same name."""
    places, from_zoo = Places(), []
    for argument in arguments:
        folder = Path(argument)
        if is_bundle(folder):
            places.fixed.append(VersionFolder(read_manifest(folder).name, 1, folder, watched=False))
        elif holds_bundles(folder):
            places.models.append(named(folder))
        elif can_list(folder) and any(map(holds_bundles, subfolders(folder))):
            places.repositories.append(folder)
        elif argument in ZOO:
            from_zoo.append(argument)
        else:
            raise ServeError(
                f"{argument!r} is not a zoo model ({', '.join(ZOO)}), a bundle from `convserve "
                "export`, or a folder of bundles laid out as NAME/VERSION/."
            )
    for name in from_zoo:
        folder = cached_bundle(ZOO[name], _Logged(), stop)
        places.fixed.append(VersionFolder(name, 1, folder, watched=False))
    return places
