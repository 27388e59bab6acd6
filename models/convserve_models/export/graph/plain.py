"""Converts a classifier's graph, from any exporter, to the form that a bundle contains."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from convserve_models.bundle.manifest import HeadName
from convserve_models.export.graph.rewriting import (
    attribute,
    producers_of,
    prune,
    put_in_front,
    rename,
)

OPSET = 20

_HEADS: dict[str, HeadName] = {"Softmax": "softmax", "LogSoftmax": "softmax", "Sigmoid": "sigmoid"}
_RESHAPING = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def make_plain(model: onnx.ModelProto, classes: int, bgr: bool) -> HeadName | None:
    """Changes the model to take RGB and to give "logits" [batch, classes].

    A final softmax or sigmoid is removed, since the server applies it. Returns which one it was.
    """
    graph = model.graph
    ranks = {
        value.name: len(value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    for node in graph.node:  # Remove stack traces, which contain the exporting machine's paths.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    _use_global_pooling(graph, ranks)
    _put_filters_in_rows(graph, ranks)
    if bgr:
        graph.initializer.append(numpy_helper.from_array(np.array([2, 1, 0]), "input.order"))
        put_in_front(graph, "Gather", "input.order", axis=1)

    last = _final_function(graph)
    scores = graph.output[0]
    scores.name = last.input[0] if last else scores.name
    flat = ranks.get(scores.name) == 2
    rename(graph, "logits", "logits.source")  # Free the name if it is in use.
    if flat:
        rename(graph, scores.name, "logits")
    else:
        graph.node.append(helper.make_node("Flatten", [scores.name], ["logits"]))
    scores.CopyFrom(helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", classes]))
    prune(graph)
    return _HEADS[last.op_type] if last else None


def _final_function(graph: onnx.GraphProto) -> onnx.NodeProto | None:
    producers = producers_of(graph)
    last = producers.get(graph.output[0].name)
    while last and last.op_type in _RESHAPING:
        last = producers.get(last.input[0])
    return last if last and last.op_type in _HEADS else None


def _use_global_pooling(graph: onnx.GraphProto, ranks: dict[str, int]) -> None:
    """Exporters write global pooling as ReduceMean, which has no integer kernel in onnxruntime."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "ReduceMean" or ranks.get(node.input[0]) != 4:
            continue
        axes = constants.get(node.input[-1])
        keeps_axes = attribute(node, "keepdims", 1)
        if axes and keeps_axes and set(numpy_helper.to_array(axes) % 4) == {2, 3}:
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")
            del node.input[1:]


def _put_filters_in_rows(graph: onnx.GraphProto, ranks: dict[str, int]) -> None:
    """Writes every dense layer as a transposed Gemm, which is the form that gets quantized."""
    matrices = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    for node in graph.node:
        dense = node.op_type == "Gemm" or (
            node.op_type == "MatMul" and ranks.get(node.input[0]) == 2
        )
        if dense and node.input[1] in matrices and not attribute(node, "transB", 0):
            rows = numpy_helper.to_array(matrices[node.input[1]]).T
            node.op_type = "Gemm"
            node.input[1] = f"{node.output[0]}.rows"
            graph.initializer.append(numpy_helper.from_array(rows, node.input[1]))
            others = [a for a in node.attribute if a.name != "transB"]
            node.ClearField("attribute")
            node.attribute.extend([*others, helper.make_attribute("transB", 1)])
