"""Rewriting a float ONNX graph in the QDQ form, which onnxruntime fuses into integer kernels."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from convserve_models.quantize.weights import quantize_weights
from convserve_models.rewriting import rebuilt

Range = tuple[float, float]  # The lowest and the highest value to represent. It includes zero.

_WEIGHTED = {"Conv", "Gemm"}
_COMPUTING = {"Add", "AveragePool", "GlobalAveragePool"}
_SELECTING = {"MaxPool", "Reshape", "Flatten"}  # Their outputs keep their input's scale.


class _Grid(NamedTuple):
    scale: np.float32
    zero_point: np.uint8


class Quantizer:
    """Plans which activations become uint8, and builds the graph once their ranges are known.

    Operators that are not listed above stay float.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._integer_nodes = [node for node in model.graph.node if self._runs_on_integers(node)]
        self.activations = self._activations()

    @property
    def layout(self) -> str:
        """Equal for graphs whose `activations` correspond, whatever the exporter named them."""
        makers = {node.output[0]: node.op_type for node in self._model.graph.node}
        shapes = [
            list(self._constants[n.input[1]].dims)
            for n in self._integer_nodes
            if n.op_type in _WEIGHTED
        ]
        outline = ([makers.get(name) for name in self.activations], shapes)
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:16]

    def _runs_on_integers(self, node: onnx.NodeProto) -> bool:
        constant = [name in self._constants for name in node.input]
        if node.op_type not in _WEIGHTED:
            return node.op_type in _COMPUTING and not any(constant)
        # Only a transposed Gemm has a filter in each row, as a convolution does.
        by_row = node.op_type == "Conv" or any(a.name == "transB" and a.i for a in node.attribute)
        return by_row and not constant[0] and all(constant[1:])

    def _activations(self) -> list[str]:
        graph = self._model.graph
        readers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                readers[name].append(node)
        selected_from = {n.output[0]: n.input[0] for n in graph.node if n.op_type in _SELECTING}

        names = []
        for node in self._integer_nodes:
            for name in node.input:
                while name in selected_from:
                    name = selected_from[name]
                names.append(name)
            # A range that starts at zero does a following ReLU's work.
            after = readers[node.output[0]]
            names.append((after[0] if [n.op_type for n in after] == ["Relu"] else node).output[0])
        left_float = self._constants.keys() | {output.name for output in graph.output}
        return [name for name in dict.fromkeys(names) if name not in left_float]

    def build(self, ranges: Sequence[Range]) -> onnx.ModelProto:
        """Takes one range for each of `activations`."""
        graph, builder = self._model.graph, _Builder()
        grids = {name: _grid(*span) for name, span in zip(self.activations, ranges, strict=True)}
        if (first := graph.input[0].name) in grids:
            builder.quantize(first, grids[first])
        weighted = {node.output[0] for node in self._integer_nodes if node.op_type in _WEIGHTED}

        for node in graph.node:
            inputs = [builder.rounded.get(name, name) for name in node.input]
            output = node.output[0]
            if output in weighted:
                arrays = [numpy_helper.to_array(self._constants[name]) for name in inputs[1:]]
                inputs[1:] = builder.parameters(output, grids[node.input[0]].scale, *arrays)
            copy = helper.make_node(
                node.op_type, inputs, node.output, node.name, domain=node.domain
            )
            copy.attribute.extend(node.attribute)
            builder.nodes.append(copy)
            if node.op_type in _SELECTING and node.input[0] in grids:
                grids[output] = grids[node.input[0]]
            if output in grids:
                builder.quantize(output, grids[output])

        used = {name for node in builder.nodes for name in node.input}
        constants = builder.constants + [t for t in graph.initializer if t.name in used]
        return rebuilt(self._model, builder.nodes, constants)


def _grid(low: float, high: float) -> _Grid:
    scale = (high - low) / 255 or 1  # A tensor may be zero throughout.
    return _Grid(np.float32(scale), np.uint8(round(-low / scale)))


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.rounded: dict[str, str] = {}  # An activation's name, to its name after Q and DQ.

    def quantize(self, name: str, grid: _Grid) -> None:
        parameters = self._constants(name, scale=grid.scale, zero_point=grid.zero_point)
        integers, self.rounded[name] = f"{name}.uint8", f"{name}.rounded"
        self.nodes += [
            helper.make_node("QuantizeLinear", [name, *parameters], [integers]),
            helper.make_node("DequantizeLinear", [integers, *parameters], [self.rounded[name]]),
        ]

    def parameters(
        self,
        layer: str,
        input_scale: np.float32,
        weights: NDArray[np.float32],
        bias: NDArray[np.float32] | None = None,
    ) -> list[str]:
        """Adds a layer's weights and bias as integers, and returns their dequantized names."""
        wide_bias = np.zeros(len(weights)) if bias is None else bias.astype(np.float64)
        # A filter that training shrank to nothing still needs a scale at which its bias fits.
        least_scales = np.maximum(np.abs(wide_bias) / input_scale / 2**30, 1e-12)
        integers, scales = quantize_weights(weights, least_scales)
        bias_scales = scales * input_scale
        bias_integers = (wide_bias / bias_scales).round().astype(np.int32)
        return [
            self._per_filter(f"{layer}.weight", integers, scales),
            self._per_filter(f"{layer}.bias", bias_integers, bias_scales),
        ]

    def _per_filter(self, name: str, integers: NDArray[Any], scales: NDArray[np.float32]) -> str:
        zeros = np.zeros(len(scales), integers.dtype)
        inputs = self._constants(name, integers=integers, scale=scales, zero_point=zeros)
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=0))
        return name

    def _constants(self, prefix: str, **values: NDArray[Any] | np.generic) -> list[str]:
        added = [numpy_helper.from_array(np.asarray(v), f"{prefix}.{k}") for k, v in values.items()]
        self.constants += added
        return [tensor.name for tensor in added]
