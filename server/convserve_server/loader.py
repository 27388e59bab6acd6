"""Keeping the loaded models in step with the folders that they come from."""

import contextlib
import ctypes
import gc
import logging
import weakref

from convserve_models.bundle import Bundle, is_bundle
from convserve_models.errors import ModelError
from convserve_server import metrics
from convserve_server.devices import Engines
from convserve_server.engine import Engine
from convserve_server.errors import ServeError
from convserve_server.model import Model
from convserve_server.repository import Repository
from convserve_server.sources import Key, Places, Source

log = logging.getLogger(__name__)

_Stamp = frozenset[tuple[str, int, int, int]]  # It changes whenever a file of the folder does.


class Loader:
    """Its methods block, and one thread at a time may call them.

    It polls, because file events don't cross network file systems or every container's mounts.
    """

    def __init__(self, places: Places, engines: Engines) -> None:
        self._places, self._engines = places, engines
        self._models: dict[Key, Model] = {}
        self._seen: dict[Key, _Stamp] = {}  # At the last look.
        self._tried: dict[Key, _Stamp] = {}
        self._rejected: dict[Key, str] = {}
        self._problems: set[str] = set()
        self._retired: list[weakref.ref[Model]] = []

    def load_all(self) -> Repository:
        """A bad version is passed over if its model has a good one, as it would be later on."""
        scan = self._places.scan()
        if scan.problems:
            raise ServeError(scan.problems[0])
        for key, source in scan.sources.items():
            self._seen[key] = _stamp(source)
            self._load(source, self._seen[key])
        served = {name for name, _ in self._models}
        for (name, _), cause in reversed(self._rejected.items()):
            if name not in served:
                raise ServeError(cause)
        self._report([])
        return Repository(self._models.values())

    def refresh(self) -> Repository | None:
        """None if nothing changed. A change counts once two looks in a row agree on it."""
        self._free_retired()
        try:
            scan = self._places.scan()
        except OSError as error:
            self._report([f"The watched folders can't be read ({error})."])
            return None
        before, earlier = dict(self._models), self._seen
        self._seen = {key: _stamp(source) for key, source in scan.sources.items()}
        for key, stamp in self._seen.items():
            if stamp == earlier.get(key) != self._tried.get(key):
                self._load(scan.sources[key], stamp)
        for key in sorted(self._tried.keys() - self._seen.keys() - earlier.keys()):
            self._remove(key)
        self._report(scan.problems)
        if self._models == before:
            return None
        self._retired += [weakref.ref(m) for m in set(before.values()) - set(self._models.values())]
        return Repository(self._models.values())

    def _load(self, source: Source, stamp: _Stamp) -> None:
        name, version, folder, _ = source
        key = name, version
        self._tried[key] = stamp
        self._rejected.pop(key, None)
        try:
            if not is_bundle(folder):
                return
            model = _open_model(source, self._engines)
        except Exception as error:  # Whatever is in the folder, the other versions go on.
            known = isinstance(error, ModelError | ServeError)
            self._rejected[key] = str(error) if known else f"{folder} can't be loaded: {error}."
            return
        finally:
            _return_free_memory()
        if _stamp(source) == stamp:  # Or what was loaded may not be what was checked.
            self._models[key] = model
            facts = {"precision": model.engine.precision, "device": model.engine.device}
            log.info(
                "Loaded %s version %d from %s: %s on %s.",
                *(name, version, folder, *facts.values()),
                extra={"event": "loaded", "model": name, "version": version, **facts},
            )

    def _remove(self, key: Key) -> None:
        name, version = key
        replaced = any(other[0] == name for other in self._models.keys() & self._seen.keys())
        if key in self._models and not replaced and any(other == name for other, _ in self._seen):
            return  # Its successor is not whole yet.
        del self._tried[key]
        self._rejected.pop(key, None)
        if self._models.pop(key, None):
            fields = {"event": "unloaded", "model": name, "version": version}
            log.info("Unloaded %s version %d.", name, version, extra=fields)

    def _report(self, problems: list[str]) -> None:
        """Says each thing once, for as long as it lasts."""
        current = {*problems, *self._rejected.values()}
        for problem in sorted(current - self._problems):
            log.error("%s What is loaded keeps serving.", problem, extra={"event": "rejected"})
        self._problems = current
        metrics.REJECTED_BUNDLES.set(len(current))

    def _free_retired(self) -> None:
        if self._retired:
            gc.collect()
            self._retired = [model for model in self._retired if model()]
            _return_free_memory()


def _open_model(source: Source, engines: Engines) -> Model:
    bundle = Bundle.open(source.folder)
    engine = engines.open(bundle)

    def open_for_tensors() -> Engine:
        if Bundle.open(source.folder).manifest != bundle.manifest:
            raise ModelError(f"{source.folder} has changed since it was loaded.")
        return engines.open_for_tensors(bundle, beside=engine)

    return Model(source.name, source.version, bundle.manifest, engine, open_for_tensors)


def _stamp(source: Source) -> _Stamp:
    with contextlib.suppress(OSError):  # A file went away under our eyes.
        files = list(source.folder.iterdir()) if source.watched else []
        found = ((file.name, file.stat()) for file in files if file.name[0] != ".")
        return frozenset((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in found)
    return frozenset()


def _return_free_memory() -> None:
    """glibc keeps freed memory in each thread's arena until it is asked for it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
