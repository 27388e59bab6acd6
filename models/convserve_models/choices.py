"""Validates the user's choices before importing anything that is slow or may be missing."""

import importlib.util
import re
from pathlib import Path
from typing import Literal, NamedTuple

from convserve_models.errors import ModelError

PRECISIONS = ("fp32", "fast", "fastest")

_EXPORT = ("torch", "onnx", "onnxscript", "safetensors", "huggingface_hub", "yaml")
# Modules that show whether each of the package's extras is installed.
EXTRAS = {
    "cpu": (
        "onnxruntime",
        "simplejpeg",
        "pillow_heif",
        "msgspec",
        "grpc_health",
        "aiohttp",
        "psutil",
    ),
    "export": _EXPORT,
    "onnx": ("onnx", "yaml"),
    "torchvision": (*_EXPORT, "torchvision"),
    "timm": (*_EXPORT, "timm"),
    "transformers": (*_EXPORT, "torchvision", "transformers"),
}


def require(*extras: str) -> None:
    """Raises ModelError, naming the extras to install, if one of their modules is missing."""
    for extra in extras:
        for module in EXTRAS[extra]:
            if not importlib.util.find_spec(module):
                raise missing_module_error(module, *extras)


def missing_module_error(module: str, *extras: str) -> ModelError:
    wanted = ",".join(extras)
    return ModelError(
        f"This needs {module}, which is not installed. Install convserve with the extras "
        f"[{wanted}]. In its source folder, run: pip install '.[{wanted}]'"
    )


def check_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise ValueError(
            f"The precision must be one of {', '.join(PRECISIONS)}, not {precision!r}."
        )
    return precision


def check_device(device: str) -> str:
    if not re.fullmatch("auto|cpu|cuda(:[0-9]{1,3})?", str(device)):
        raise ValueError(f"Use auto, cpu, cuda, or cuda:N for one GPU, not {device!r}.")
    return str(device)


class ModelSpec(NamedTuple):
    """The parsed MODEL argument of `convserve export`."""

    kind: Literal["zoo", "timm", "torchvision", "hub", "folder", "factory", "onnx", "program"]
    target: str  # The name or path that identifies the model within its source.
    name: str  # The default name for the bundle.
    extra: str  # The extra that must be installed to load the model.


def parse_model(text: str) -> ModelSpec:
    name = re.split("[:/]", text)[-1]
    if text.lower().endswith(".onnx"):
        return ModelSpec("onnx", text, Path(text).stem, "onnx")
    if text.lower().endswith(".pt2"):
        return ModelSpec("program", text, Path(text).stem, "export")
    if text.startswith("hf:"):
        return ModelSpec("hub", text.removeprefix("hf:"), name, "transformers")
    if Path(text, "config.json").is_file():
        return ModelSpec("folder", text, Path(text).resolve().name, "transformers")
    if text.startswith("torchvision:"):
        return ModelSpec("torchvision", name, name, "torchvision")
    if text.startswith("timm:"):
        return ModelSpec("timm", text.removeprefix("timm:"), name, "timm")
    return ModelSpec("factory" if ":" in text else "zoo", text, name, "export")
