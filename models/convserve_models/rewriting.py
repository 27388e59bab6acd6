"""What every rewrite of an ONNX graph keeps."""

from collections.abc import Sequence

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
