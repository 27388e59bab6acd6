"""Telling users which extra a command needs, before an import fails."""

import importlib.util

import click

_EXPORT = ("torch", "onnx", "onnxscript", "safetensors", "huggingface_hub")
_MODULES = {
    "cpu": ("onnxruntime", "simplejpeg", "pillow_heif", "msgspec", "grpc_health", "aiohttp"),
    "export": _EXPORT,
    "onnx": ("onnx",),
    "timm": (*_EXPORT, "timm"),
}


def require(*extras: str) -> None:
    missing = [m for extra in extras for m in _MODULES[extra] if not importlib.util.find_spec(m)]
    if missing:
        wanted = ",".join(extras)
        raise click.ClickException(
            f"This command needs {missing[0]}, which is not installed. Install convserve with "
            f"the extras [{wanted}]; in its source folder: pip install '.[{wanted}]'"
        )
