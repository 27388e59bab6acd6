"""The file that `convserve classify --embeddings` writes."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from convserve import ConvserveError, Result
from convserve.cli.options import check_replaceable


class EmbeddingsReport:
    """Collects the embeddings in memory, and writes them all at the end."""

    def __init__(self, path: Path, replace: bool) -> None:
        if path.suffix.lower() not in (".npy", ".npz"):
            raise click.UsageError("--embeddings takes a file that ends in .npz or .npy.")
        check_replaceable(path, replace)
        if not importlib.util.find_spec("numpy"):
            raise click.UsageError("--embeddings needs numpy: pip install numpy")
        self._path = path
        self._rows: list[Any] = []

    def add(self, outcome: Result | ConvserveError) -> None:
        import numpy as np

        if isinstance(outcome, Result) and outcome.embedding is None:
            raise ConvserveError("The server is too old to return embeddings. Upgrade it.")
        found = isinstance(outcome, Result) and outcome.embedding
        self._rows.append(np.array(found or [np.nan], np.float32))

    def write(self, files: Sequence[str]) -> None:
        """A file that could not be read gets a row of NaN."""
        import numpy as np

        rows = np.array(np.broadcast_arrays(*self._rows))
        with self._path.open("wb") as file:
            if self._path.suffix.lower() == ".npy":
                np.save(file, rows)
            else:
                np.savez(file, files=files, embeddings=rows)
