"""Putting a bundle in place, so that readers see all of it or no bundle at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from convserve_models.bundle import MANIFEST_FILE, is_bundle, read_manifest
from convserve_models.errors import ModelError


def check_destination(out: Path, replace: bool) -> None:
    if is_bundle(out):
        if not replace:
            raise ModelError(f"{out} already holds a bundle. Add --force to replace it.")
    elif out.exists() and (not out.is_dir() or any(p.name[0] != "." for p in out.iterdir())):
        raise ModelError(
            f"{out} exists and is not an empty folder or a bundle. Give --out a new folder."
        )


@contextlib.contextmanager
def staged(out: Path, replace: bool) -> Iterator[Path]:
    """Yields a hidden folder whose files become `out`. A failure leaves nothing behind."""
    check_destination(out, replace)
    out = out.resolve()
    # The nearest folder that exists is on the right file system, even if `out` is a mount point.
    stage = next(p for p in (out, *out.parents) if p.exists()) / f".partial-{uuid.uuid4().hex}"
    stage.mkdir()
    try:
        yield stage
        for path in stage.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        check_destination(out, replace)
        if out.exists():
            _move_files(stage, out)
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            stage.rename(out)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _move_files(stage: Path, out: Path) -> None:
    """The manifest makes a folder a bundle, so it goes first and comes back last."""
    if is_bundle(out):
        old_files: list[str] = []  # Files that the old manifest does not list are the user's.
        with contextlib.suppress(ModelError):
            old_files += read_manifest(out).sha256
        for name in [MANIFEST_FILE, *old_files]:
            (out / name).unlink(missing_ok=True)
    for path in sorted(stage.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
        path.replace(out / path.name)
