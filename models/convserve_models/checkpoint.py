"""Files of named tensors: safetensors or torch's own format, by their suffix."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from convserve_models.errors import ModelError

# Stored beside the tensors by `convserve train`, so that export need not ask for it.
_PRESET_KEY = "convserve.preprocess"
_CURE = "Save it with torch.save(network.state_dict(), FILE) or as .safetensors."


def write_checkpoint(path: Path, tensors: dict[str, Tensor], preset: str) -> None:
    if _is_safetensors(path):
        path.write_bytes(safetensors.torch.save(tensors, {_PRESET_KEY: preset}))
    else:
        # torch keeps a state dict's notes here, where they don't disturb load_state_dict.
        state = OrderedDict(tensors)
        vars(state)["_metadata"] = {_PRESET_KEY: preset}
        torch.save(state, path)


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """The tensors, and their preprocessing preset if the file names one. No pickled code runs."""
    try:
        if _is_safetensors(path):
            with safetensors.safe_open(path, "pt") as file:
                return safetensors.torch.load_file(path), (file.metadata() or {}).get(_PRESET_KEY)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = "is not a checkpoint, or holds pickled code, which convserve does not run"
        raise ModelError(f"{path} {cause}. {_CURE}") from error
    except Exception as error:  # A damaged file fails in many ways.
        raise ModelError(f"{path} is damaged or is not a checkpoint ({error}). {_CURE}") from error
    if not isinstance(state, Mapping) or not all(isinstance(v, Tensor) for v in state.values()):
        raise ModelError(f"{path} holds something other than named tensors. {_CURE}")
    return dict(state), getattr(state, "_metadata", {}).get(_PRESET_KEY)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"
