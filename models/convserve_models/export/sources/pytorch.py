"""Runs a PyTorch module, and converts it to ONNX."""

import contextlib
import hashlib
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.cost.network import write_layers
from convserve_models.errors import ModelError, summary
from convserve_models.export.classifier import USUAL_ADVICE
from convserve_models.export.graph.plain import OPSET
from convserve_models.inference.session import Floats
from convserve_models.weights.checkpoint import TORCHSCRIPT_REMEDY


@dataclass
class TorchNetwork:
    """Changes the module in place: it is moved to the CPU, and set to FP32 and evaluation mode."""

    module: torch.nn.Module
    reference = "PyTorch"
    advice = USUAL_ADVICE

    def __post_init__(self) -> None:
        parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
        self.module = getattr(self.module, "_orig_mod", self.module)  # From torch.compile.
        if isinstance(self.module, parallel):
            self.module = self.module.module
        if isinstance(self.module, torch.jit.ScriptModule):
            raise ModelError(
                f"PyTorch's exporter does not accept TorchScript. {TORCHSCRIPT_REMEDY}"
            )
        self.module.to("cpu", torch.float32)
        with contextlib.suppress(NotImplementedError):  # A torch.export program has only one mode.
            self.module.eval()
        self.module.register_forward_hook(lambda module, inputs, answer: _logits_of(answer))

    def checksum(self) -> str:
        """The SHA-256 of the tensors, for weights that did not come from a file."""
        digest = hashlib.sha256()
        for tensor in (*self.module.parameters(), *self.module.buffers()):
            digest.update(tensor.detach().numpy().tobytes())
        return digest.hexdigest()

    def run(self, image: Floats) -> Floats:
        return scores_of(self.module, image)

    def record_layers(self, recipe: Preprocessing, folder: Path) -> None:
        write_layers(self.module, recipe.shape, folder)

    def to_onnx(self, recipe: Preprocessing) -> onnx.ModelProto:
        # The exporter would treat a batch size of 1 as a constant.
        example = torch.zeros(2, recipe.channels, recipe.height, recipe.width)
        return as_onnx(self.module, args=(example,), dynamic_shapes=({0: "batch"},))


def scores_of(module: torch.nn.Module, images: Floats) -> Floats:
    with torch.no_grad():
        answer = _logits_of(module(torch.tensor(images)))  # A copy, which the module may change.
    if not isinstance(answer, torch.Tensor):
        raise ModelError(
            f"The network returns a {type(answer).__name__}. Wrap it in a module that returns "
            "only the tensor of class scores."
        )
    return answer.numpy()


def as_onnx(
    network: torch.nn.Module | torch.export.ExportedProgram, **tracing: Any
) -> onnx.ModelProto:
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                network,
                input_names=["input"],
                output_names=["logits"],
                opset_version=OPSET,
                verbose=False,
                **tracing,
            )
    except torch.onnx.OnnxExporterError as error:
        advice = (
            "ONNX lacks that operator, at least with these arguments. Replace the layer with "
            "one that does the same, such as MaxPool2d for AdaptiveMaxPool2d."
            if type(error).__name__ == "ConversionError"
            else "Look for steps that depend on a tensor's values or on the batch size."
        )
        raise ModelError(f"PyTorch can't export the network: {summary(error)}. {advice}") from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    return model


def _logits_of(answer: object) -> object:
    """transformers' models, among others, return an object or a dict with the logits in it."""
    if isinstance(answer, dict):
        return answer.get("logits", answer)
    return getattr(answer, "logits", answer)


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns about its own internals. What matters is checked on the saved file."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
