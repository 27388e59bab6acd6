"""A model's default version, which a file in its folder of versions records."""

import contextlib
import os
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path

from convserve_models.bundle import Bundle, read_manifest
from convserve_models.bundle.versions import bundles_in, named, parse_version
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
        raise ModelError(f"{file} holds no version number. Run `convserve promote` again.")
    return version


def default_version(versions: Collection[int], promoted: int | None) -> int:
    """If the promoted one is missing, an older one is safer than one that nobody approved."""
    approved = [version for version in versions if promoted is None or version <= promoted]
    return max(approved) if approved else min(versions)


def change_of_classes(old: Sequence[str], new: Sequence[str]) -> str | None:
    if len(old) != len(new):
        return f"it has {len(new)} classes in place of {len(old)}"
    changed = (
        f"class {n} is {b!r} in place of {a!r}"
        for n, (a, b) in enumerate(zip(old, new, strict=True))
        if a != b
    )
    return next(changed, None)


def promote(model: Path, version: int, progress: Progress) -> None:
    name, versions = named(model).name, bundles_in(model)
    if not versions:
        raise ModelError(
            f"{model} holds no versions. Give one model's folder, as in repository/birds, which "
            "has bundles in 1/, 2/ and so on."
        )
    if version not in versions:
        listed = ", ".join(map(str, sorted(versions)))
        raise ModelError(f"{name} has no version {version}. It has: {listed}.")
    labels, instead = Bundle.open(versions[version]).manifest.labels, ""
    with contextlib.suppress(ModelError):  # Promoting is also how a broken default is mended.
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
