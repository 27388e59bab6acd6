"""A plain graph's other forms: on disk, with a uint8 entry, and with other outputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.export.graph.rewriting import rebuilt, rename
from convserve_models.inference.session import EMBEDDING

_AFTER_DENSE = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze"}
_INLINE_BYTES = 64  # Shape inference has to read small tensors, such as Reshape's, in the graph.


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
        if not file.tell():
            file.write(b"\0")  # An empty file can't be mapped.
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
    graph.input[0].CopyFrom(pixels_input(recipe))
    return model


def pixels_input(recipe: Preprocessing) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["batch", *recipe.shape])


def add_embedding(graph: onnx.GraphProto) -> None:
    """Gives the input of the dense layer that makes the logits as a second output, if one does."""
    makers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name for tensor in graph.initializer}
    node = makers.get(graph.output[0].name)
    while node and (
        node.op_type in _AFTER_DENSE or (node.op_type == "Add" and node.input[1] in constants)
    ):
        node = makers.get(node.input[0])
    if node and node.op_type in ("Gemm", "MatMul"):
        for name in (EMBEDDING, "embedding.wide"):  # Whatever has the name gives it up.
            rename(graph, name, f"{name}.source")
        source = node.input[0]
        graph.node.append(
            helper.make_node("Cast", [source], ["embedding.wide"], to=TensorProto.FLOAT)
        )
        graph.node.append(helper.make_node("Flatten", ["embedding.wide"], [EMBEDDING]))
        graph.output.append(helper.make_tensor_value_info(EMBEDDING, TensorProto.FLOAT, None))


def with_outputs(graph: Path, names: Sequence[str]) -> bytes:
    """A saved graph, changed to return these tensors."""
    model = onnx.load(graph, load_external_data=False)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    serialized: bytes = model.SerializeToString()
    return serialized
