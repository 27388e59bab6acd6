"""Files of named tensors: safetensors or torch's own format, by their suffix."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from convserve_models.errors import ModelError, summary
from convserve_models.weights import unpickling

# Stored beside the tensors by `convserve train`, so that export need not ask for it.
_PRESET_KEY = "convserve.preprocess"
_CURE = "Save it with torch.save(network.state_dict(), FILE) or as .safetensors."
TORCHSCRIPT_CURE = (
    "Make an ONNX file of it, with torch.onnx.export(torch.jit.load(FILE), example, 'model.onnx', "
    "dynamo=False), and export that."
)
# By a file that their archive holds.
_PROGRAMS = {
    "constants.pkl": f"TorchScript, which holds code as well as weights. {TORCHSCRIPT_CURE}",
    "archive_format": "a torch.export program. Name it FILE.pt2, and give it as MODEL.",
}

State = dict[str, Tensor]


class Checkpoint(NamedTuple):
    tables: dict[str, State]  # By where they lie in the file: "", or such as "state_dict.".
    preset: str | None = None  # The preprocessing, if the file names it.
    key: str = ""  # Where the user says that the network's tensors lie.
    from_timm: bool = False  # Saved by timm's training script.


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
    except ModelError:
        raise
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
    return Checkpoint(tables, notes.get(_PRESET_KEY), key, {"arch", "args"} <= set(content))


def _tables(content: object, place: str = "") -> Iterator[tuple[str, State]]:
    if isinstance(content, dict):
        if state := {str(k): v for k, v in dict.items(content) if isinstance(v, Tensor)}:
            yield place, state
        for name, value in dict.items(content):
            if isinstance(name, str):  # An optimizer numbers its tables.
                yield from _tables(value, f"{place}{name}.")


def _unpickle(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        for name in names & _PROGRAMS.keys():  # torch.load would hand TorchScript to its compiler.
            raise ModelError(f"{path} is {_PROGRAMS[name]}")
    return torch.load(path, map_location="cpu", pickle_module=unpickling, weights_only=False)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"
