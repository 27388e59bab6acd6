"""Finds the bundle that the argument of `load` refers to."""

from pathlib import Path
from typing import NamedTuple

from convserve.errors import ModelNotFoundError
from convserve_models.bundle import is_bundle, read_manifest
from convserve_models.bundle.promotion import default_version, promoted_version
from convserve_models.bundle.versions import bundles_in, named
from convserve_models.progress import PrintedProgress
from convserve_models.zoo import ZOO
from convserve_models.zoo.cache import cached_bundle


class Found(NamedTuple):
    name: str
    version: int
    folder: Path


def find_model(model: str, version: int | None) -> Found:
    """Returns the bundle with the name and version that a server would give it."""
    folder = Path(model).absolute()
    if is_bundle(folder):
        name, versions = read_manifest(folder).name, {1: folder}
    elif versions := bundles_in(folder):
        name = named(folder).name
        version = version or default_version(versions, promoted_version(folder))
    elif model in ZOO:
        name, versions = model, {1: cached_bundle(ZOO[model], PrintedProgress())}
    else:
        raise ModelNotFoundError(
            f"{model!r} is not a zoo model ({', '.join(ZOO)}), a bundle from `convserve export`, "
            "or a folder that contains the numbered versions of one model."
        )
    version = max(versions) if version is None else version
    if version not in versions:
        listed = ", ".join(map(str, sorted(versions)))
        raise ModelNotFoundError(f"{name} has no version {version}. It has: {listed}.")
    return Found(name, version, versions[version])
