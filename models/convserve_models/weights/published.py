"""Downloads published weights, and loads a checkpoint into a zoo network."""

from pathlib import Path

import huggingface_hub
import torch
from torch import nn

from convserve_models.bundle import sha256_of
from convserve_models.errors import ModelError, summary
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import Checkpoint
from convserve_models.weights.loading import build_and_load
from convserve_models.weights.timm_names import from_timm
from convserve_models.zoo import HubFile, ZooModel
from convserve_models.zoo.networks import build_network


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
        raise ModelError(
            f"The weights of {model.name} could not be downloaded from {source}: {summary(error)}. "
            "Check your network connection, or copy the file to this machine and run `convserve "
            f"export {model.name} --weights FILE --out DIR`."
        ) from error
    if sha256_of(path) != model.sha256:
        raise ModelError(
            f"{path.resolve()} does not match the checksum of {model.name}'s published weights. "
            "Delete it and try again."
        )
    return path


def load_network(
    model: ZooModel, checkpoint: Checkpoint, progress: Progress, channels: int | None = None
) -> nn.Module:
    """Takes the number of classes from the checkpoint. Accepts torchvision's names or timm's."""

    def empty(classes: int) -> nn.Module:
        with torch.device("meta"):  # Every value is about to be replaced.
            return build_network(model, classes, channels)

    translate = from_timm(model.name, empty(1))
    return build_and_load(checkpoint, empty, model.name, progress, translate)
