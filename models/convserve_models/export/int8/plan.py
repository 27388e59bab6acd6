"""Decides which nodes of a float graph run on integers, and which tensors become uint8."""

import hashlib
import math
from collections.abc import Collection

import onnx
from onnx import numpy_helper

from convserve_models.export.graph.rewriting import attribute, readers_of

Range = tuple[float, float]  # The lowest and the highest value to represent. It includes zero.

WEIGHTED = {"Conv", "Gemm"}
# onnxruntime has integer kernels for these. They help only if the inputs are already integers.
_COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"}
SELECTING = {"MaxPool", "Reshape", "Flatten"}  # Their outputs keep their input's scale.

# Outside these bounds an activation function is flat, to within a uint8 step.
_USEFUL_INPUTS = {
    "Sigmoid": (-8.0, 8.0),
    "SiLU": (-8.0, math.inf),
    "HardSwish": (-3.0, math.inf),
    "Gelu": (-4.0, math.inf),
}


class Plan:
    """`layers` are the convolutions and dense layers that could run on integers, in graph order.

    All of them do, except those whose indexes are in `float_layers`. Leaving layers in floating
    point never adds to `activations`.
    """

    def __init__(self, model: onnx.ModelProto, float_layers: Collection[int] = ()) -> None:
        self.model = model
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.readers = readers_of(model.graph)
        self.layers = [node for node in model.graph.node if self._has_filters(node)]
        self.layer_inputs = [*dict.fromkeys(node.input[0] for node in self.layers)]
        self.integer_layers = {
            node.output[0] for n, node in enumerate(self.layers) if n not in float_layers
        }

        self.integer_nodes: set[str] = set()  # By their outputs.
        self.integer_results: set[str] = set()  # Tensors that no longer exist as floats.
        selected_from: dict[str, str] = {}
        names = []
        for node in model.graph.node:
            output = node.output[0]
            if node.op_type in SELECTING:
                selected_from[output] = selected_from.get(node.input[0], node.input[0])
            inputs = [selected_from.get(name, name) for name in node.input]
            if output in self.integer_layers:
                inputs = inputs[:1]
            elif node.op_type not in _COMPUTING or not self.integer_results.issuperset(inputs):
                continue
            self.integer_nodes.add(output)
            self.integer_results.add(result := self.rectified(output))
            names += [*inputs, result]
        logits = model.graph.output[0].name
        self.activations = [name for name in dict.fromkeys(names) if name != logits]

    @property
    def layout(self) -> str:
        """A hash that is equal for graphs whose `activations` correspond, whatever their names."""
        makers = {node.output[0]: node.op_type for node in self.model.graph.node}
        shapes = [list(self.constants[node.input[1]].dims) for node in self.layers]
        outline = ([makers.get(name) for name in self.activations], shapes)
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:16]

    def useful_bounds(self, activation: str) -> Range:
        """Values beyond these change nothing downstream, so the range can leave them out."""
        match sorted(self.readers[activation], key=lambda node: node.op_type):
            case [only]:
                function = only.op_type
            case [product, gate] if (product.op_type, gate.op_type) == ("Mul", "Sigmoid"):
                function = "SiLU" if self.readers[gate.output[0]] == [product] else ""
            case _:
                function = ""
        return _USEFUL_INPUTS.get(function, (-math.inf, math.inf))

    def _has_filters(self, node: onnx.NodeProto) -> bool:
        """Only a transposed Gemm has a filter in each row, as a convolution does."""
        if node.op_type not in WEIGHTED:
            return False
        only_weights_transposed = attribute(node, "transB", 0) > attribute(node, "transA", 0)
        by_row = node.op_type == "Conv" or only_weights_transposed
        constant = [name in self.constants for name in node.input]
        return bool(by_row) and not constant[0] and all(constant[1:])

    def rectified(self, output: str) -> str:
        """Skips a following ReLU or ReLU6, since quantizing to a range from zero does its work."""
        match self.readers[output]:
            case [node] if node.op_type == "Relu" or self.clips_at_zero(node):
                return str(node.output[0])
        return output

    def clips_at_zero(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Clip" or len(node.input) < 2 or node.input[1] not in self.constants:
            return False
        return bool(numpy_helper.to_array(self.constants[node.input[1]]) == 0)
