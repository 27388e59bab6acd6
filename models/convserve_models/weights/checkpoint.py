"""Files of named tensors: safetensors or torch's own format, by their suffix."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from convserve_models.errors import ModelError, summary

# Stored beside the tensors by `convserve train`, so that export need not ask for it.
_PRESET_KEY = "convserve.preprocess"
_CURE = "Save it with torch.save(network.state_dict(), FILE) or as .safetensors."
_USUAL_GLOBALS = [
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
]

State = dict[str, Tensor]


class Checkpoint(NamedTuple):
    tables: dict[str, State]  # By where they lie in the file: "", or such as "state_dict.".
    preset: str | None = None  # The preprocessing, if the file names it.
    key: str = ""  # Where the user says that the network's tensors lie.


def write_checkpoint(path: Path, tensors: State, preset: str) -> None:
    if _is_safetensors(path):
        path.write_bytes(safetensors.torch.save(tensors, {_PRESET_KEY: preset}))
    else:
        # torch keeps a state dict's notes here, where they don't disturb load_state_dict.
        state = OrderedDict(tensors)
        vars(state)["_metadata"] = {_PRESET_KEY: preset}
        torch.save(state, path)


def read_checkpoint(path: Path, key: str = "") -> Checkpoint:
    """No pickled code runs."""
    try:
        if _is_safetensors(path):
            with safetensors.safe_open(path, "pt") as file:
                content, notes = safetensors.torch.load_file(path), file.metadata() or {}
        else:
            content = _unpickle(path)
            notes = getattr(content, "_metadata", {})
        tables = dict(_tables(content))
    except pickle.UnpicklingError as error:
        cause = "is not a checkpoint, or holds pickled code, which convserve does not run"
        raise ModelError(f"{path} {cause}. {_CURE}") from error
    except Exception as error:  # A damaged file fails in many ways.
        cause = f"is damaged or is not a checkpoint ({summary(error)})"
        raise ModelError(f"{path} {cause}. {_CURE}") from error
    if not tables:
        raise ModelError(
            f"{path} holds no named tensors. A whole saved network is pickled code, which "
            f"convserve does not run. {_CURE}"
        )
    return Checkpoint(tables, notes.get(_PRESET_KEY), key)


def _tables(content: object, place: str = "") -> Iterator[tuple[str, State]]:
    if isinstance(content, Mapping):
        if state := {str(k): v for k, v in content.items() if isinstance(v, Tensor)}:
            yield place, state
        for name, value in content.items():
            if isinstance(name, str):  # An optimizer numbers its tables.
                yield from _tables(value, f"{place}{name}.")


class _Ignored:
    """Stands in for NumPy's objects, whose state is a tuple."""

    def __init__(self, *arguments: object) -> None: ...
    def __setstate__(self, state: object) -> None: ...


class _IgnoredTable:
    """Stands in for all others. torch sets items and attributes alike only on an OrderedDict."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _unpickle(path: Path) -> Any:
    """Trainers save their options and scores too. Those get stand-ins, and nothing is imported."""
    zipped = zipfile.is_zipfile(path)  # torch can't list what its older format refers to.
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else _USUAL_GLOBALS
    with torch.serialization.safe_globals(
        [(_Ignored if name.startswith("numpy.") else _IgnoredTable, name) for name in names]
    ):
        return torch.load(path, map_location="cpu", weights_only=True)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"
