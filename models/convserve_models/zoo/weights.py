"""Fetching published weights, and loading a checkpoint into a zoo network."""

import importlib
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
import torch
from torch import Tensor, nn

from convserve_models.bundle import sha256_of
from convserve_models.errors import ModelError
from convserve_models.zoo import HubFile, ZooModel

# timm stores VGG's first two dense layers as convolutions, under its own names.
_TIMM_VGG_LAYERS = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}


def fetch_published(model: ZooModel) -> Path:
    """Downloads into Hugging Face's or torch's usual cache, unless the file is there already."""
    source = model.weights
    try:
        if isinstance(source, Path):
            path = source
        elif isinstance(source, HubFile):
            path = Path(
                huggingface_hub.hf_hub_download(
                    source.repository, "model.safetensors", revision=source.revision
                )
            )
        else:
            path = Path(torch.hub.get_dir(), "checkpoints", source.rpartition("/")[2])
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.hub.download_url_to_file(source, str(path), hash_prefix=model.sha256)
    except Exception as error:  # Each HTTP library has its own errors.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ModelError(
            f"The weights of {model.name} could not be downloaded from {source}: {cause}. Check "
            f"the network, or copy the file here and run `convserve export {model.name} --weights "
            "FILE --out DIR`."
        ) from error
    if sha256_of(path) != model.sha256:
        raise ModelError(
            f"{path.resolve()} does not have the checksum of {model.name}'s published weights. "
            "Delete it and try again."
        )
    return path


def build_network(model: ZooModel, classes: int) -> nn.Module:
    module, _, name = model.network.partition(":")
    network: nn.Module = getattr(importlib.import_module(f"{__package__}.{module}"), name)(classes)
    return network


def load_network(model: ZooModel, checkpoint: Mapping[str, Tensor]) -> tuple[nn.Module, int]:
    """The network, ready to evaluate, and its number of classes. Nothing loads partly."""
    state = dict(_in_our_layout(key, tensor) for key, tensor in checkpoint.items())
    with torch.device("meta"):  # Every value is about to be replaced.
        *_, last_bias = build_network(model, 1).state_dict()
        classes = state[last_bias].numel() if last_bias in state else 1
        network = build_network(model, classes)

    # Older checkpoints lack BatchNorm's step counter, which evaluation does not use.
    wanted = network.state_dict()
    state = {key: torch.tensor(0) for key in wanted if key.endswith("num_batches_tracked")} | state
    problems = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [k for k in wanted if k in state and state[k].shape != wanted[k].shape],
    }
    if found := [f"{kind}: {_some(keys)}" for kind, keys in problems.items() if keys]:
        raise ModelError(
            f"These are not weights for {model.name}. Tensors {'; '.join(found)}. Check the "
            "model's name and the file."
        )
    network.load_state_dict(state, assign=True)
    return network.float().eval(), classes


def _in_our_layout(key: str, tensor: Tensor) -> tuple[str, Tensor]:
    layer, _, kind = key.rpartition(".")
    if layer not in _TIMM_VGG_LAYERS:
        return key, tensor
    return f"{_TIMM_VGG_LAYERS[layer]}.{kind}", tensor.flatten(1) if tensor.ndim > 2 else tensor


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
