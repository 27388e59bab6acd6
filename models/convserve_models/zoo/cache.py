"""The cache of zoo bundles. A subprocess exports them, so that this one never imports torch."""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import platformdirs

from convserve_models.bundle import Bundle, DamagedBundleError, is_bundle
from convserve_models.bundle.manifest import FORMAT_VERSION
from convserve_models.choices import EXTRAS
from convserve_models.errors import ModelError
from convserve_models.progress import Progress
from convserve_models.zoo import ZooModel

# Increase this whenever export produces a better bundle from the same weights and ranges.
_EXPORT_REVISION = 3
_EXPORTER = "convserve_models.export.zoo_bundle"


def cache_folder(model: ZooModel) -> Path:
    stored = model.int8_recipe_file, model.draft_file
    key = (
        FORMAT_VERSION,
        _EXPORT_REVISION,
        model.sha256,
        model.preprocessing,
        model.labels,
        [file.read_bytes() for file in stored if file.exists()],
    )
    root = os.environ.get("CONVSERVE_CACHE") or platformdirs.user_cache_dir("convserve")
    return Path(root, f"{model.name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}")


def cached_bundle(
    model: ZooModel, progress: Progress, stop: threading.Event | None = None
) -> Bundle:
    """Opens the model's bundle in the cache, after exporting it if it is missing or damaged.

    Setting `stop` cancels a running export, which then counts as failed.
    """
    folder = cache_folder(model)
    if folder.exists():
        try:
            return Bundle.open(folder)
        except (DamagedBundleError, FileNotFoundError):
            progress.say(f"The cached copy of {model.name} is damaged, so it is being replaced.")
            shutil.rmtree(folder, ignore_errors=True)
    if not all(map(importlib.util.find_spec, EXTRAS["export"])):
        raise ModelError(
            f"{model.name} has to be exported once, which needs PyTorch. Install convserve with "
            "the `export` extra, or export the model on another machine and give the bundle's "
            "folder."
        )
    progress.say(f"Exporting {model.name} into the cache. This happens once.")
    # -P keeps Python files in the working folder from shadowing the installed packages.
    command = [sys.executable, "-P", "-m", _EXPORTER, model.name, str(folder)]
    cause = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            while process.returncode is None and not (stop and stop.is_set()):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    cause, _ = process.communicate(timeout=0.1)
        finally:
            process.terminate()
    # Check the folder instead of the exit code, since another process may have exported it first.
    if not is_bundle(folder):
        raise ModelError(
            cause.strip() or f"Exporting {model.name} failed (exit code {process.returncode})."
        )
    return Bundle.open(folder)
