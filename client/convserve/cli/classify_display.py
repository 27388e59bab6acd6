"""What `convserve classify` prints. Each row is printed as soon as its answer arrives."""

import json
from collections.abc import Sequence
from typing import Any

from convserve import ConvserveError, Result
from convserve.cli.signals import uninterrupted
from convserve.cli.terminal import printable


class TableReport:
    def __init__(self, files: Sequence[str]) -> None:
        self._width = min(60, max(len("File"), max(map(len, files))))
        self._header = f"{'File':{self._width}}  Probability  Label\n"

    def add(self, file: str, outcome: Result | ConvserveError) -> None:
        if isinstance(outcome, Result):
            cells = [(f"{p.probability:.1%}", p.label) for p in outcome.predictions]
        else:
            cells = [("error", str(outcome))]
        name = printable(file)
        width = max(self._width, len(name))
        rows = (
            f"{'' if n else name:{width}}  {value:>11}  {printable(text)}"
            for n, (value, text) in enumerate(cells)
        )
        print(self._header + "\n".join(rows), flush=True)
        self._header = ""


class JsonReport:
    """Prints a list with one object on each line, and closes it even if the run is interrupted."""

    def __init__(self) -> None:
        self._last = "["  # Held back until it is known whether a comma follows.

    def add(self, file: str, outcome: Result | ConvserveError) -> None:
        fields = _fields(outcome) if isinstance(outcome, Result) else {"error": str(outcome)}
        print(self._last if self._last == "[" else f"{self._last},")
        self._last = json.dumps({"file": file, **fields}, default=_fields)

    def close(self) -> None:
        with uninterrupted():
            print(f"{self._last}\n]", flush=True)


def _fields(result: Any) -> dict[str, Any]:
    """Several times faster than dataclasses.asdict, which copies every value."""
    return {name: getattr(result, name) for name in result.__slots__}
