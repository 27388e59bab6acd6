"""Moves a finished bundle into place, so that readers never see a partial one."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from convserve_models.bundle import MANIFEST_FILE, is_bundle, read_manifest
from convserve_models.errors import ModelError

_SCRATCH = ".partial-"


def check_destination(out: Path, replace: bool) -> None:
    if is_bundle(out):
        if not replace:
            raise ModelError(f"{out} already contains a bundle. Add --force to replace it.")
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
    with _scratch_in(next(p for p in (out, *out.parents) if p.exists())) as stage:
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


@contextlib.contextmanager
def _scratch_in(parent: Path) -> Iterator[Path]:
    """Yields a locked scratch folder. Unlocked ones, which killed exports leave, are removed."""
    stage = parent / f"{_SCRATCH}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as in_use:
        with _locked(parent):  # So that no other export has a folder that is not yet locked.
            for other in parent.glob(_SCRATCH + "[0-9a-f]" * 32):
                with _locked(other, wait=False) as abandoned:
                    if abandoned:
                        shutil.rmtree(other, ignore_errors=True)
            stage.mkdir()
            in_use.enter_context(_locked(stage))
            in_use.callback(shutil.rmtree, stage, ignore_errors=True)
        yield stage


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Yields whether it got the lock. Some network file systems can't lock a folder."""
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            import fcntl  # Windows has no fcntl, but os.open has already failed there.

            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            locked = False
        else:
            locked = True
        yield locked


def _move_files(stage: Path, out: Path) -> None:
    """The manifest marks a folder as a bundle, so it is removed first and added last."""
    if is_bundle(out):
        old_files: list[str] = []  # Files that the old manifest does not list are the user's.
        with contextlib.suppress(ModelError):
            old_files += read_manifest(out).sha256
        for name in [MANIFEST_FILE, *old_files]:
            (out / name).unlink(missing_ok=True)
    for path in sorted(stage.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
        path.replace(out / path.name)
