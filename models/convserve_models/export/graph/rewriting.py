"""Utilities that the ONNX graph rewrites share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper


def rebuilt(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], constants: Sequence[onnx.TensorProto]
) -> onnx.ModelProto:
    """A new model with `model`'s inputs, outputs and opsets. Its weights are not copied."""
    graph = model.graph
    return helper.make_model(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, constants),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        producer_name="convserve",
    )


def readers_of(graph: onnx.GraphProto) -> defaultdict[str, list[onnx.NodeProto]]:
    """Maps each tensor's name to the nodes that read it."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


def producers_of(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """Maps each tensor's name to the node that computes it."""
    return {name: node for node in graph.node for name in node.output}


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Renames a tensor wherever it is produced or read."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
    named: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for value in named:
        if value.name == old:
            value.name = new


def put_in_front(graph: onnx.GraphProto, op_type: str, *constants: str, **attributes: Any) -> None:
    """Adds a step between the graph's input and the nodes that read it."""
    first = graph.input[0].name
    rename(graph, first, result := f"{first}.{op_type}")
    graph.input[0].name = first
    graph.node.insert(0, helper.make_node(op_type, [first, *constants], [result], **attributes))


def prune(graph: onnx.GraphProto) -> None:
    """Drops the nodes and constants that no output depends on."""
    needed = {output.name for output in graph.output}
    for place, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            del graph.node[place]
        else:
            needed |= inputs_of(node)
    for place, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name not in needed:
            del graph.initializer[place]


def inputs_of(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, including outer tensors that an If's branches or a Loop's body read."""
    nested = (inner for attribute in node.attribute for inner in attribute.g.node)
    return set(node.input).union(*map(inputs_of, nested))
