"""From the arguments of `convserve serve` to the bundles that they stand for."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from convserve_models.bundle import is_bundle, read_manifest
from convserve_models.manifest import NAME_PATTERN, NAME_RULE
from convserve_models.zoo import ZOO
from convserve_server.errors import ServeError
from convserve_server.zoo_cache import cached_bundle


class Source(NamedTuple):
    name: str
    version: int
    folder: Path


async def find_sources(arguments: Sequence[str]) -> list[Source]:
    """A folder that holds bundles wins over a zoo model of the same name."""
    on_disk = {argument: _bundles_in(Path(argument)) for argument in arguments}
    for argument, found in on_disk.items():
        if not found and argument not in ZOO:
            raise ServeError(
                f"{argument!r} is not a zoo model ({', '.join(ZOO)}), a bundle from `convserve "
                "export`, or a folder of bundles laid out as NAME/VERSION/."
            )

    sources: dict[tuple[str, int], Source] = {}
    for argument, found in on_disk.items():
        for source in found or [Source(argument, 1, await cached_bundle(ZOO[argument]))]:
            if not re.match(NAME_PATTERN, source.name):
                raise ServeError(f"Rename {source.folder.parent}: it names a model. {NAME_RULE}")
            other = sources.setdefault((source.name, source.version), source)
            if not other.folder.samefile(source.folder):
                raise ServeError(
                    f"{other.folder} and {source.folder} are both version {source.version} of "
                    f"{source.name}. Export one with another --name, or lay them out as "
                    "NAME/VERSION/."
                )
    return list(sources.values())


def _bundles_in(folder: Path) -> list[Source]:
    """In a bundle, in one model's folder of versions, or in a repository of such folders."""
    if is_bundle(folder):
        return [Source(read_manifest(folder).name, 1, folder)]
    models = [path for path in _subfolders(folder) if not is_bundle(path)]
    own = _versions(folder.resolve() if folder.name in ("", "..") else folder)
    return own or [source for model in models for source in _versions(model)]


def _versions(model: Path) -> list[Source]:
    bundles = [path for path in _subfolders(model) if is_bundle(path)]
    for path in bundles:
        if not re.fullmatch("0*[1-9][0-9]{0,8}", path.name):
            raise ServeError(
                f"{path} is a bundle, but its name is not a version from 1 to 999999999. Serve it "
                "by its own path, or lay the folder out as NAME/VERSION/."
            )
    return [Source(model.name, int(path.name), path) for path in bundles]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.is_dir())
