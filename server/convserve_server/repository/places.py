"""From the arguments of `convserve serve` to the bundles that they stand for."""

import logging
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from convserve_models.bundle import Bundle, is_bundle, read_manifest
from convserve_models.bundle.manifest import NAME_PATTERN, NAME_RULE
from convserve_models.bundle.promotion import PROMOTED_FILE, promoted_version
from convserve_models.bundle.versions import bundles_in, can_list, named, parse_version, subfolders
from convserve_models.errors import ModelError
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
    promoted: dict[str, int] = field(default_factory=dict)  # 0 where the record can't be read.
    problems: list[str] = field(default_factory=list)

    def add(self, found: VersionFolder) -> None:
        other = self.versions.setdefault((found.name, found.version), found)
        if other != found and other.folder.resolve() != found.folder.resolve():
            self.problems.append(
                f"{other.folder} and {found.folder} are both version {found.version} of "
                f"{found.name}. Export one with another --name, or lay them out as NAME/VERSION/."
            )

    def add_versions(self, model: Path) -> None:
        if is_bundle(model):
            self.problems.append(f"{model} is a bundle with no version. Move it to {model}/1.")
        for path in subfolders(model):
            if (version := parse_version(path.name)) and re.match(NAME_PATTERN, model.name):
                self.add(VersionFolder(model.name, version, path, watched=True))
            elif version and is_bundle(path):
                self.problems.append(
                    f"Rename {model}, because its name is used as the model's. {NAME_RULE}"
                )
            elif is_bundle(path):
                self.problems.append(
                    f"{path} is a bundle, but its name is not a version from 1 to 999999999. "
                    "Serve it by its own path, or lay the folder out as NAME/VERSION/."
                )
        try:
            if promoted := promoted_version(model):
                self.promoted[model.name] = promoted
        except ModelError as error:
            self.promoted[model.name] = 0
            self.problems.append(str(error))


class Watched:
    """A folder of VERSION/ or of NAME/VERSION/. The first bundles found in it decide which."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._last = named(folder), Scan()
        self._is_model: bool | None = None

    def scan(self) -> Scan:
        """While the folder can't be read, its last contents are assumed."""
        try:
            scan = Scan()
            for model in self._models():
                scan.add_versions(model)
        except OSError as error:
            problem = f"{self._folder} can't be read ({error.strerror})."
            return Scan(self._last.versions, self._last.promoted, [problem])
        self._last = scan
        return scan

    def _models(self) -> list[Path]:
        inside = [path for path in subfolders(self._folder) if can_list(path)]
        if self._is_model is None:
            own, deeper = len(bundles_in(self._folder)), sum(len(bundles_in(p)) for p in inside)
            self._is_model = own > deeper if own or deeper else None
        return [self._folder] if self._is_model else inside


@dataclass
class Places:
    fixed: list[VersionFolder] = field(default_factory=list)  # Lone bundles, and the zoo's.
    watched: list[Watched] = field(default_factory=list)
    opened: dict[Path, Bundle] = field(default_factory=dict)  # The cache has verified these.

    def open(self, folder: Path) -> Bundle:
        return self.opened.pop(folder, None) or Bundle.open(folder)

    def scan(self) -> Scan:
        whole = Scan()
        for found in self.fixed:
            whole.add(found)
        for part in map(Watched.scan, self.watched):
            for found in part.versions.values():
                whole.add(found)
            whole.promoted |= part.promoted
            whole.problems += part.problems
        return whole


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
        elif _holds_bundles(folder) or (argument not in ZOO and _is_emptied(folder)):
            places.watched.append(Watched(folder))
        elif argument in ZOO:
            from_zoo.append(argument)
        else:
            raise ServeError(
                f"{argument!r} is not a zoo model ({', '.join(ZOO)}), a bundle from `convserve "
                "export`, or a folder of bundles laid out as NAME/VERSION/."
            )
    for name in from_zoo:
        bundle = cached_bundle(ZOO[name], _Logged(), stop)
        places.opened[bundle.folder] = bundle
        places.fixed.append(VersionFolder(name, 1, bundle.folder, watched=False))
    if clashes := Places(places.fixed).scan().problems:
        raise ServeError(clashes[0])
    return places


def _holds_bundles(folder: Path) -> bool:
    inside = [path for path in subfolders(folder) if can_list(path)] if can_list(folder) else []
    return any(is_bundle(path) or any(map(is_bundle, subfolders(path))) for path in inside)


def _is_emptied(folder: Path) -> bool:
    """A folder that contains other files was more likely named by mistake."""
    return can_list(folder) and not any(
        path.is_file() and path.name[0] != "." and path.name != PROMOTED_FILE
        for path in folder.iterdir()
    )
