"""Derives other forms of a plain graph: with external weights, uint8 input or other outputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.export.graph.rewriting import producers_of, rebuilt, rename
from convserve_models.inference.session import EMBEDDING

_AFTER_DENSE = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze"}
_INLINE_BYTES = 64  # Shape inference needs small tensors, such as Reshape's, inside the graph.


def save_weights(model: onnx.ModelProto, weights: Path) -> onnx.ModelProto:
    """Writes the weights file, and returns a copy of the graph that refers to it."""
    source = model.graph
    tensors = []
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
    """Returns the network with the uint8 input "pixels" [batch, height, width, channels]."""
    # The constants span a whole row. onnxruntime may move the arithmetic to channels-last, where
    # broadcasting three values at a time would cost over a millisecond per image.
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
    """If the network ends in a dense layer, adds that layer's input as a second output."""
    producers = producers_of(graph)
    constants = {tensor.name for tensor in graph.initializer}
    node = producers.get(graph.output[0].name)
    while node and (
        node.op_type in _AFTER_DENSE or (node.op_type == "Add" and node.input[1] in constants)
    ):
        node = producers.get(node.input[0])
    if node and node.op_type in ("Gemm", "MatMul"):
        for name in (EMBEDDING, "embedding.wide"):  # Free these names if they are in use.
            rename(graph, name, f"{name}.source")
        source = node.input[0]
        graph.node.append(
            helper.make_node("Cast", [source], ["embedding.wide"], to=TensorProto.FLOAT)
        )
        graph.node.append(helper.make_node("Flatten", ["embedding.wide"], [EMBEDDING]))
        graph.output.append(helper.make_tensor_value_info(EMBEDDING, TensorProto.FLOAT, None))


def with_outputs(graph: Path, names: Sequence[str]) -> bytes:
    """Loads a saved graph, and changes it to return these tensors."""
    model = onnx.load(graph, load_external_data=False)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    serialized: bytes = model.SerializeToString()
    return serialized
