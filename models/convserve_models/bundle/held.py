"""A file that stays readable after it is deleted."""

import os
import weakref
from pathlib import Path


class HeldFile:
    """It has as much of Path's interface as loading a network needs, for one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.name, self.parent, self._file = path.name, path.parent, path.open("rb")
        self._opened = self.stat()
        weakref.finalize(self, self._file.close)

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read_bytes(self) -> bytes:
        self._file.seek(0)
        data = self._file.read()
        if self.stat().st_mtime_ns != self._opened.st_mtime_ns:
            raise OSError(f"{self.parent / self.name} has changed since it was loaded.")
        return data


File = Path | HeldFile
