"""Bundles of zoo models, exported on first use by a subprocess so that torch stays out of here."""

import asyncio
import contextlib
import hashlib
import importlib.util
import logging
import os
import sys
from pathlib import Path

import platformdirs

from convserve_models.bundle import is_bundle
from convserve_models.manifest import FORMAT_VERSION
from convserve_models.zoo import ZooModel
from convserve_server.errors import ServeError

log = logging.getLogger(__name__)

# Raise this when export starts to write something better from the same weights and ranges.
_EXPORT_REVISION = 1


def cache_folder(model: ZooModel) -> Path:
    recipe = model.int8_recipe_file.read_bytes() if model.int8_recipe_file.exists() else b""
    key = (
        FORMAT_VERSION,
        _EXPORT_REVISION,
        model.sha256,
        model.preprocessing,
        model.labels,
        recipe,
    )
    root = os.environ.get("CONVSERVE_CACHE") or platformdirs.user_cache_dir("convserve")
    return Path(root, f"{model.name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}")


async def cached_bundle(model: ZooModel) -> Path:
    folder = cache_folder(model)
    if is_bundle(folder):
        return folder
    if importlib.util.find_spec("torch") is None:
        raise ServeError(
            f"{model.name} has to be exported once, which needs PyTorch. Install convserve with "
            "the `export` extra, or export it elsewhere and serve the bundle's folder."
        )
    log.info("Exporting %s into the cache. This happens once.", model.name)
    # -P keeps Python files in the working folder from shadowing the installed packages.
    command = ["-P", "-m", "convserve", "export", model.name, f"--out={folder}"]
    process = await asyncio.create_subprocess_exec(sys.executable, *command)
    try:
        await process.wait()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):  # Ctrl-C reaches it too.
            process.terminate()
        await process.wait()
        raise
    # The folder decides, not the exit code: another server may have got there first.
    if not is_bundle(folder):
        raise ServeError(f"Exporting {model.name} failed (exit code {process.returncode}).")
    return folder
