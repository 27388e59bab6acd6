"""Reads and writes checkpoints. The suffix selects safetensors or PyTorch's own format."""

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

# `convserve train` stores the preset's name under this key, so that export need not ask for it.
_PRESET_KEY = "convserve.preprocess"
_REMEDY = "Save it with torch.save(network.state_dict(), FILE) or as .safetensors."
TORCHSCRIPT_REMEDY = (
    "Convert it to ONNX with torch.onnx.export(torch.jit.load(FILE), example, 'model.onnx', "
    "dynamo=False), and then export the ONNX file."
)
# Saved programs that are mistaken for checkpoints, by a file that only their archives contain.
_PROGRAMS = {
    "constants.pkl": f"TorchScript, which contains code as well as weights. {TORCHSCRIPT_REMEDY}",
    "archive_format": "a torch.export program. Rename it to FILE.pt2, and give it as MODEL.",
}

State = dict[str, Tensor]


class Checkpoint(NamedTuple):
    state_dicts: dict[str, State]  # By their key in the file, such as "" or "model.".
    preset: str | None = None  # The preprocessing, if the file names it.
    key: str = ""  # The value of --weights-key.
    from_timm: bool = False  # Saved by timm's training script.


def write_checkpoint(path: Path, tensors: State, preset: str) -> None:
    if _is_safetensors(path):
        path.write_bytes(safetensors.torch.save(tensors, {_PRESET_KEY: preset}))
    else:
        # PyTorch keeps a state dict's metadata here, where load_state_dict does not object to it.
        state = OrderedDict(tensors)
        vars(state)["_metadata"] = {_PRESET_KEY: preset}
        torch.save(state, path)


def read_checkpoint(path: Path, key: str = "") -> Checkpoint:
    """Reads every state dict in the file, without running any pickled code."""
    try:
        if _is_safetensors(path):
            with safetensors.safe_open(path, "pt") as file:
                content = safetensors.torch.load_file(path)
                metadata = file.metadata() or {}
        else:
            content = _unpickle(path)
            metadata = getattr(content, "_metadata", {})
        state_dicts = dict(_state_dicts(content))
    except ModelError:
        raise
    except pickle.UnpicklingError as error:
        cause = "is not a checkpoint, or contains pickled code, which convserve does not run"
        raise ModelError(f"{path} {cause}. {_REMEDY}") from error
    except Exception as error:  # A damaged file fails in many ways.
        cause = f"is damaged or is not a checkpoint ({summary(error)})"
        raise ModelError(f"{path} {cause}. {_REMEDY}") from error
    if not state_dicts:
        raise ModelError(
            f"{path} contains no named tensors. If it is a whole saved network, then it is pickled "
            f"code, which convserve does not run. {_REMEDY}"
        )
    from_timm = {"arch", "args"} <= set(content)
    return Checkpoint(state_dicts, metadata.get(_PRESET_KEY), key, from_timm)


def _state_dicts(content: object, place: str = "") -> Iterator[tuple[str, State]]:
    if isinstance(content, dict):
        if state := {str(k): v for k, v in dict.items(content) if isinstance(v, Tensor)}:
            yield place, state
        for name, value in dict.items(content):
            if isinstance(name, str):  # Optimizer state has integer keys, and is skipped.
                yield from _state_dicts(value, f"{place}{name}.")


def _unpickle(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        for name in names & _PROGRAMS.keys():  # torch.load would hand TorchScript to its compiler.
            raise ModelError(f"{path} is {_PROGRAMS[name]}")
    return torch.load(path, map_location="cpu", pickle_module=unpickling, weights_only=False)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"
