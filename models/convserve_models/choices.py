"""Checking what a user asks for, before anything is imported that is slow or may be missing."""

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
    """Says which extra is needed, before an import fails."""
    missing = [m for extra in extras for m in EXTRAS[extra] if not importlib.util.find_spec(m)]
    if missing:
        wanted = ",".join(extras)
        raise ModelError(
            f"This needs {missing[0]}, which is not installed. Install convserve with the extras "
            f"[{wanted}]; in its source folder: pip install '.[{wanted}]'"
        )


def check_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"The precision is one of {', '.join(PRECISIONS)}, not {precision!r}.")
    return precision


def check_device(device: str) -> str:
    if not re.fullmatch("auto|cpu|cuda(:[0-9]{1,3})?", str(device)):
        raise ValueError(f"Use auto, cpu, cuda, or cuda:N for one GPU, not {device!r}.")
    return str(device)


class ModelSpec(NamedTuple):
    """The MODEL of `convserve export`."""

    kind: Literal["zoo", "timm", "torchvision", "transformers", "factory", "onnx", "program"]
    target: str  # What its source needs to find it.
    name: str  # The bundle's, unless the user gives one.
    extra: str  # What has to be installed to read it.


def parse_model(text: str) -> ModelSpec:
    name = re.split("[:/]", text)[-1]
    if text.lower().endswith(".onnx"):
        return ModelSpec("onnx", text, Path(text).stem, "onnx")
    if text.lower().endswith(".pt2"):
        return ModelSpec("program", text, Path(text).stem, "export")
    if text.startswith("hf:"):
        return ModelSpec("transformers", text.removeprefix("hf:"), name, "transformers")
    if Path(text, "config.json").is_file():
        return ModelSpec("transformers", text, Path(text).resolve().name, "transformers")
    if text.startswith("torchvision:"):
        return ModelSpec("torchvision", name, name, "torchvision")
    if text.startswith("timm:"):
        return ModelSpec("timm", text.removeprefix("timm:"), name, "timm")
    return ModelSpec("factory" if ":" in text else "zoo", text, name, "export")
