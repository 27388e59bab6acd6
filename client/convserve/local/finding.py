"""Finds the bundle that the argument of `load` refers to."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from convserve.errors import ModelNotFoundError
from convserve_models.bundle import Bundle, is_bundle
from convserve_models.bundle.promotion import default_version, promoted_version
from convserve_models.bundle.versions import bundles_in, named, no_such_version
from convserve_models.progress import PrintedProgress
from convserve_models.zoo import ZOO
from convserve_models.zoo.cache import cached_bundle


class Found(NamedTuple):
    name: str
    version: int
    bundle: Bundle


def find_model(model: str, version: int | None) -> Found:
    """Opens the bundle, and gives it the name and version that a server would."""
    folder = Path(model).absolute()
    if not is_bundle(folder) and (versions := bundles_in(folder)):
        name = named(folder).name
        version = version or default_version(versions, promoted_version(folder))
        _check_version(name, version, versions)
        return Found(name, version, Bundle.open(versions[version]))
    if is_bundle(folder):
        bundle = Bundle.open(folder)
    elif model in ZOO:
        bundle = cached_bundle(ZOO[model], PrintedProgress())
    else:
        raise ModelNotFoundError(
            f"{model!r} is not a zoo model ({', '.join(ZOO)}), a bundle from `convserve export`, "
            "or a folder that contains the numbered versions of one model."
        )
    _check_version(bundle.manifest.name, version or 1, [1])
    return Found(bundle.manifest.name, 1, bundle)


def _check_version(name: str, version: int, versions: Collection[int]) -> None:
    if version not in versions:
        raise ModelNotFoundError(no_such_version(name, version, versions))
