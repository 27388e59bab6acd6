"""Keeping the loaded models in sync with the folders that they come from."""

import contextlib
import logging
import threading
import weakref

from convserve_models.bundle import is_bundle
from convserve_models.errors import ModelError
from convserve_models.inference.devices import Devices
from convserve_server.errors import ServeError
from convserve_server.heap import return_free_memory
from convserve_server.repository import Repository
from convserve_server.repository.defaults import choose_defaults, log_changes
from convserve_server.repository.model import Model
from convserve_server.repository.places import Key, Places, Scan, VersionFolder
from convserve_server.telemetry import gauges

log = logging.getLogger(__name__)

_Stamp = frozenset[tuple[str, int, int, int]]  # It changes whenever a file of the folder does.


class Loader:
    """Its methods block, and one thread at a time may call them.

    It polls, because file events don't cross network file systems or every container's mounts.
    """

    def __init__(self, places: Places, devices: Devices, stopping: threading.Event) -> None:
        self._places, self._devices, self._stopping = places, devices, stopping
        self._models: dict[Key, Model] = {}
        self._seen: dict[Key, _Stamp] = {}  # At the last scan.
        self._tried: dict[Key, _Stamp] = {}
        self._rejected: dict[Key, str] = {}
        self._problems: set[str] = set()
        self._retired: list[weakref.ref[Model]] = []
        self._repository = Repository([], {})

    def load_all(self) -> Repository:
        """It skips whatever `refresh` would skip, unless that leaves nothing to serve."""
        scan = self._places.scan()
        for key, found in scan.versions.items():
            self._seen[key] = _stamp(found)
            self._load(found, self._seen[key])
            if key in self._rejected and not found.watched:
                raise ServeError(self._rejected[key])
        if not self._models and (causes := [*reversed(self._rejected.values()), *scan.problems]):
            raise ServeError(causes[0])
        self._update(scan)
        return self._repository

    def refresh(self) -> Repository | None:
        """None if nothing changed. A change counts once two scans in a row agree on it."""
        self._free_retired()
        scan, earlier = self._places.scan(), self._seen
        self._seen = {key: _stamp(found) for key, found in scan.versions.items()}
        for key, stamp in self._seen.items():
            if stamp == earlier.get(key) != self._tried.get(key):
                self._load(scan.versions[key], stamp)
        for key in sorted(self._tried.keys() - self._seen.keys() - earlier.keys()):
            self._remove(key)
        return self._repository if self._update(scan) else None

    def _update(self, scan: Scan) -> bool:
        """Whether there is a new repository."""
        old = self._repository
        defaults, problems = choose_defaults(self._models, scan.promoted, old)
        self._report([*scan.problems, *problems])
        new = Repository(self._models.values(), defaults)
        if (new.models, new.defaults) == (old.models, old.defaults):
            return False
        log_changes(old, new)
        self._retired += [weakref.ref(model) for model in set(old.models) - set(new.models)]
        self._repository = new
        return True

    def _load(self, found: VersionFolder, stamp: _Stamp) -> None:
        name, version, folder, watched = found
        key = name, version
        self._tried[key] = stamp
        self._rejected.pop(key, None)
        try:
            if self._stopping.is_set() or not is_bundle(folder):
                return
            model = Model(name, version, self._places.open(folder), self._devices, watched)
        except Exception as error:  # Whatever is in the folder, the other versions keep serving.
            known = isinstance(error, ModelError)
            self._rejected[key] = str(error) if known else f"{folder} can't be loaded: {error}."
            return
        finally:
            return_free_memory()
        if _stamp(found) == stamp:  # Otherwise what was loaded may not be what was checked.
            self._models[key] = model
            facts = {"precision": model.precision, "device": model.device}
            log.info(
                "Loaded %s version %d from %s: %s on %s%s.",
                *(name, version, folder, *facts.values(), ", with a draft" * model.has_draft),
                extra={"event": "loaded", "model": name, "version": version, **facts},
            )

    def _remove(self, key: Key) -> None:
        name, version = key
        replaced = any(other[0] == name for other in self._models.keys() & self._seen.keys())
        if key in self._models and not replaced and any(other == name for other, _ in self._seen):
            return  # Its successor is not complete yet.
        del self._tried[key]
        self._rejected.pop(key, None)
        if self._models.pop(key, None):
            fields = {"event": "unloaded", "model": name, "version": version}
            log.info("Unloaded %s version %d.", name, version, extra=fields)

    def _report(self, problems: list[str]) -> None:
        """Logs each problem once, when it first appears."""
        current = {*problems, *self._rejected.values()}
        for problem in sorted(current - self._problems):
            log.error("%s The loaded versions keep serving.", problem, extra={"event": "rejected"})
        self._problems = current
        gauges.REJECTED_BUNDLES.set(len(current))

    def _free_retired(self) -> None:
        if self._retired:
            return_free_memory()
            self._retired = [model for model in self._retired if model()]


def _stamp(found: VersionFolder) -> _Stamp:
    with contextlib.suppress(OSError):  # A file was deleted meanwhile.
        files = list(found.folder.iterdir()) if found.watched else []
        stats = ((file.name, file.stat()) for file in files if file.name[0] != ".")
        return frozenset((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in stats)
    return frozenset()
