"""A file that stays readable after it is deleted."""

import os
import weakref
from pathlib import Path


class HeldFile:
    """Implements the part of Path's interface that loading a network needs. Not thread-safe."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.parent = path.parent
        self._file = path.open("rb")
        self._stat_when_opened = self.stat()
        weakref.finalize(self, self._file.close)

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read_bytes(self) -> bytes:
        self._file.seek(0)
        data = self._file.read()
        if self.stat().st_mtime_ns != self._stat_when_opened.st_mtime_ns:
            raise OSError(f"{self.parent / self.name} has changed since it was loaded.")
        return data


File = Path | HeldFile
