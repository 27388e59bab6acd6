"""Reads and sets a model's default version, which is recorded in a file in the model's folder."""

import contextlib
import os
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path

from convserve_models.bundle import Bundle, read_manifest
from convserve_models.bundle.versions import bundles_in, named, no_such_version, parse_version
from convserve_models.errors import ModelError
from convserve_models.progress import Progress

PROMOTED_FILE = "promoted"


def promoted_version(model: Path) -> int | None:
    file = model / PROMOTED_FILE
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as text:
            version = parse_version(text.read(100).strip())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ModelError(f"{file} can't be read: {error.strerror}.") from error
    if not version:
        raise ModelError(
            f"{file} does not contain a version number. Run `convserve promote` again."
        )
    return version


def default_version(versions: Collection[int], promoted: int | None) -> int:
    """If the promoted version is missing, an older one is safer than one that nobody approved."""
    approved = [version for version in versions if promoted is None or version <= promoted]
    return max(approved) if approved else min(versions)


def change_of_classes(old: Sequence[str], new: Sequence[str]) -> str | None:
    """Describes the first difference between two lists of class names, if there is one."""
    if len(old) != len(new):
        return f"it has {len(new)} classes instead of {len(old)}"
    for number, (old_name, new_name) in enumerate(zip(old, new, strict=True)):
        if old_name != new_name:
            return f"class {number} is {new_name!r} instead of {old_name!r}"
    return None


def promote(model: Path, version: int, progress: Progress) -> None:
    name = named(model).name
    versions = bundles_in(model)
    if not versions:
        raise ModelError(
            f"{model} contains no versions. Give one model's folder, such as repository/birds, "
            "which has its bundles in 1/, 2/ and so on."
        )
    if version not in versions:
        raise ModelError(no_such_version(name, version, versions))
    labels = Bundle.open(versions[version]).manifest.labels
    instead = ""
    with contextlib.suppress(ModelError):  # A broken default must not prevent its replacement.
        if (before := default_version(versions, promoted_version(model))) != version:
            instead = f", in place of version {before}"
            if change := change_of_classes(read_manifest(versions[before]).labels, labels):
                progress.say(f"Warning: version {version} changes the classes: {change}.")

    scratch = model / f".{PROMOTED_FILE}-{uuid.uuid4().hex}"
    try:
        with scratch.open("w") as file:
            print(version, file=file, flush=True)
            os.fsync(file.fileno())
        scratch.replace(model / PROMOTED_FILE)
    finally:
        scratch.unlink(missing_ok=True)
    progress.say(f"Version {version} is now the default of {name}{instead}.")
