"""Counts the parameters and multiply-adds of an ONNX graph."""

from math import prod

from onnx import NodeProto

from convserve_models.cost.layers import Kind, MisfitError, Shape, Window, sides
from convserve_models.cost.ledger import Ledger, Step, Weights, window
from convserve_models.cost.shapes import ShapedGraph, attributes, label

# The positions of each operator's weights and bias. Its other inputs are scales or statistics.
_CONVOLUTIONS = {
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "ConvInteger": (1,),
    "QLinearConv": (3, 8),
}
_PRODUCTS = {"Gemm": (1, 2), "MatMul": (1,), "MatMulInteger": (1,), "QLinearMatMul": (3,)}
_CHANNEL_NORMS = {"BatchNormalization", "GroupNormalization", "InstanceNormalization"}
_NORMS = dict.fromkeys([*_CHANNEL_NORMS, "LayerNormalization", "RMSNormalization"], (1, 2))
_PARAMETER_PLACES = _CONVOLUTIONS | _PRODUCTS | _NORMS

_POOLS: dict[str, Kind] = {"MaxPool": "max pool", "AveragePool": "avg pool"}
_RECODING = {"Cast", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear"}
_UNCOUNTED = {"Attention", "DeformConv", "Einsum", "GRU", "LSTM", "RNN"}
_MIXING = {"Add", "Concat", "Div", "Mul", "PRelu", "Sub", *_UNCOUNTED}


class GraphCount:
    """`account` has the layers, and `nodes` the node that computes each of them."""

    def __init__(self, graph: ShapedGraph) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []
        self._ledger = Ledger(graph.batch)
        self._made_of: dict[str, Weights] = {
            name: {name: prod(tensor.dims)} for name, tensor in graph.stored.items()
        }
        # Maps the output of each layer that has no bias yet to the layer's index.
        self._awaiting_bias: dict[str, int] = {}
        for node in graph.nodes:
            if node.output[0] not in graph.from_image:
                self._made_of[node.output[0]] = self._constant(node)
                continue
            self._record(node)
            if len(self._ledger.layers) > len(self.nodes):
                self.nodes.append(node)
        self.account = self._ledger.account(graph.image_shape)

    def _constant(self, node: NodeProto) -> Weights:
        """Weights may be cast, dequantized or transposed on the way to their layer."""
        output = node.output[0]
        if node.op_type in ("Constant", "ConstantOfShape"):
            return {output: prod(self.graph.shape(output))}
        if node.op_type == "Shape":
            return {}
        return self._weights(list(node.input if node.op_type in _MIXING else node.input[:1]))

    def _weights(self, tensors: list[str]) -> Weights:
        return {k: size for name in tensors for k, size in self._made_of.get(name, {}).items()}

    def _step(self, node: NodeProto) -> Step:
        weights: Weights = {}
        if places := _PARAMETER_PLACES.get(node.op_type):
            weights = self._weights([t for at, t in enumerate(node.input) if at in (0, *places)])
        elif node.op_type in _MIXING and self.nodes:  # Before the first layer it is preprocessing.
            # A scalar is not a parameter, but part of a formula, such as GELU's.
            weights = {k: size for k, size in self._weights(list(node.input)).items() if size > 1}
        # Exporters number their nodes, and name the weights after the modules.
        owner, dot, role = str(next(iter(weights), "")).rpartition(".")
        name = owner if dot and role == "weight" else label(node)
        source = next(tensor for tensor in node.input if tensor in self.graph.from_image)
        return Step(name, self.graph.shape(source), self.graph.shape(node.output[0]), weights)

    def _record(self, node: NodeProto) -> None:
        operator = node.op_type
        step = self._step(node)
        ledger = self._ledger
        if operator in _CONVOLUTIONS or operator in _PRODUCTS:
            self._record_weighted(node, step)
        elif operator in _POOLS:
            ledger.pool(step, _POOLS[operator], _window(node, step))
        elif operator.removeprefix("Global") in _POOLS:
            ledger.pool(step, _POOLS[operator.removeprefix("Global")], window(step.source[2:]))
        elif operator == "ReduceMean":
            as_input = [axis for name in node.input[1:] if name for axis in self.graph.value(name)]
            ledger.mean(step, attributes(node).get("axes", as_input))
        elif operator in _NORMS:
            ledger.norm(step, channels_first=operator in _CHANNEL_NORMS)
        elif operator in ("Flatten", "Reshape"):
            ledger.reshape(step)
        elif operator in _RECODING and node.input[0] in self._awaiting_bias:
            self._awaiting_bias[node.output[0]] = self._awaiting_bias[node.input[0]]
        elif operator == "Add" and (index := self._biased_layer(node, step)) is not None:
            ledger.bias(step, index)
        else:
            ledger.uncounted |= {operator} & _UNCOUNTED
            ledger.other(step)

    def _record_weighted(self, node: NodeProto, step: Step) -> None:
        left = node.input[0]
        right = node.input[_PARAMETER_PLACES[node.op_type][0]]
        if node.op_type in _CONVOLUTIONS:
            kernel = self.graph.shape(right)
            moves = _window(node, step, kernel[2:])
            self._ledger.convolution(step, kernel, moves, node.op_type == "ConvTranspose")
        else:
            weighted = not {left, right} <= self.graph.from_image
            self._ledger.product(step, self.graph.terms(node), weighted)
        if len(step.weights) == 1:
            self._awaiting_bias[node.output[0]] = len(self.nodes)

    def _biased_layer(self, node: NodeProto, step: Step) -> int | None:
        for tensor in node.input:
            if (index := self._awaiting_bias.get(tensor)) is not None:
                filters = self._ledger.layers[index].output_shape[-1]
                return index if sum(step.weights.values()) == filters else None
        return None


def _window(node: NodeProto, step: Step, filter: Shape = ()) -> Window:
    given = attributes(node)
    filter = filter or given["kernel_shape"]
    strides, dilations = (given.get(key, [1] * len(filter)) for key in ("strides", "dilations"))
    spans = [(side - 1) * dilation + 1 for side, dilation in zip(filter, dilations, strict=True)]
    # How far the filter's last position extends beyond the input, along each axis.
    large, small = step.source[2:], step.output[2:]
    if node.op_type == "ConvTranspose":
        large, small = small, large
    axes = zip(large, small, strides, spans, strict=True)
    lacking = [max((out - 1) * stride + span - side, 0) for side, out, stride, span in axes]
    padding = given.get("pads", [0] * 2 * len(filter))
    if (automatic := given.get("auto_pad", b"")).startswith(b"SAME"):
        less, more = [n // 2 for n in lacking], [n - n // 2 for n in lacking]
        padding = less + more if automatic == b"SAME_UPPER" else more + less
    # ONNX's shape inference rounds toward zero, so it can report an output where no filter fits.
    overhangs = any(n > sum(padding[axis :: len(filter)]) for axis, n in enumerate(lacking))
    if min(step.output) < 1 or (overhangs and not given.get("ceil_mode")):
        raise MisfitError(
            f"{step.name} would get a {sides(step.source[2:])} input, which is smaller than its "
            "filter"
        )
    return window(filter, strides, padding, dilations, given.get("group", 1))
