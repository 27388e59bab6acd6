"""ONNX graphs: from PyTorch, with a uint8 entry, and on disk."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from convserve_models.manifest import Preprocessing
from convserve_models.rewriting import rebuilt

_OPSET = 20
_INLINE_BYTES = 64  # Shape inference has to read small tensors, such as Reshape's, in the graph.


def to_onnx(network: torch.nn.Module, recipe: Preprocessing) -> onnx.ModelProto:
    """The plain classifier: float "input" [batch, channels, height, width] to "logits"."""
    example = torch.zeros(2, recipe.channels, recipe.height, recipe.width)  # 1 would be frozen.
    with _quiet_exporter():
        program = torch.onnx.export(
            network,
            (example,),
            input_names=["input"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths in them.
    _use_global_pooling(model.graph)
    return model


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


def _use_global_pooling(graph: onnx.GraphProto) -> None:
    """The exporter writes it as ReduceMean, for which onnxruntime has no integer kernel."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    for node in graph.node:
        if node.op_type != "ReduceMean" or ranks.get(node.input[0]) != 4:
            continue
        axes = constants.get(node.input[-1])
        drops_axes = any(a.name == "keepdims" and not a.i for a in node.attribute)
        if axes and not drops_axes and set(numpy_helper.to_array(axes) % 4) == {2, 3}:
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")
            del node.input[1:]
            if not any(axes.name in other.input for other in graph.node):
                graph.initializer.remove(axes)


def save_weights(model: onnx.ModelProto, weights: Path) -> onnx.ModelProto:
    """Returns a small copy of the graph that points into `weights`. `model` is unchanged."""
    source, tensors = model.graph, []
    with weights.open("wb") as file:
        for tensor in source.initializer:
            if len(data := tensor.raw_data) > _INLINE_BYTES:
                file.write(bytes(-file.tell() % 64))  # Aligned, for readers that map the file.
                place = {"location": weights.name, "offset": file.tell(), "length": len(data)}
                file.write(data)
                tensor = TensorProto(
                    name=tensor.name,
                    dims=tensor.dims,
                    data_type=tensor.data_type,
                    data_location=TensorProto.EXTERNAL,
                    external_data=[
                        onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()
                    ],
                )
            tensors.append(tensor)
    return rebuilt(model, source.node, tensors)


def with_pixel_entry(plain: onnx.ModelProto, recipe: Preprocessing) -> onnx.ModelProto:
    """The same network behind uint8 "pixels" [batch, height, width, channels]."""
    # The constants span a whole row. onnxruntime may move the arithmetic to channels-last, where
    # broadcasting three values at a time would cost over a millisecond an image.
    row = (1, recipe.channels, 1, recipe.width)
    mean, std = (np.repeat(v, recipe.width).reshape(row) for v in (recipe.mean, recipe.std))
    constants = {"pixels.scale": 1 / (255 * std), "pixels.shift": -mean / std}
    entry = [
        helper.make_node("Transpose", ["pixels"], ["pixels.planar"], perm=[0, 3, 1, 2]),
        helper.make_node("Cast", ["pixels.planar"], ["pixels.float"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["pixels.float", "pixels.scale"], ["pixels.scaled"]),
        helper.make_node("Add", ["pixels.scaled", "pixels.shift"], ["input"]),
    ]
    model = onnx.ModelProto()
    model.CopyFrom(plain)
    graph = model.graph
    graph.ClearField("node")
    graph.node.extend([*entry, *plain.graph.node])
    graph.initializer.extend(
        numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()
    )
    graph.input[0].CopyFrom(
        helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["batch", *recipe.shape])
    )
    return model


def with_outputs(graph: Path, names: list[str]) -> bytes:
    """A saved graph, changed to return these tensors."""
    model = onnx.load(graph, load_external_data=False)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    serialized: bytes = model.SerializeToString()
    return serialized
