"""Rewrites a float ONNX graph in the QDQ form, which onnxruntime fuses into integer kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from convserve_models.export.graph.rewriting import rebuilt
from convserve_models.export.int8.plan import SELECTING, WEIGHTED, Plan, Range
from convserve_models.export.int8.weights import least_scales, mean_errors, quantize_weights


class _Grid(NamedTuple):
    scale: np.float32
    zero_point: np.uint8


def quantized(
    plan: Plan, ranges: Mapping[str, Range], means: Mapping[str, Sequence[float]]
) -> onnx.ModelProto:
    """`ranges` covers the plan's activations, and `means` has its layer inputs' channel means."""
    graph = plan.model.graph
    builder = _Builder()
    grids = {name: _grid(*ranges[name]) for name in plan.activations}
    if (first := graph.input[0].name) in grids:
        builder.quantize(first, grids[first])

    for node in graph.node:
        output = node.output[0]
        selects = node.op_type in SELECTING and node.input[0] in grids
        on_integers = selects or output in plan.integer_nodes
        # A float node takes the unrounded tensor, where there still is one.
        inputs = [
            builder.rounded.get(name, name) if on_integers or name in plan.integer_results else name
            for name in node.input
        ]
        if output in plan.integer_layers:
            arrays = [numpy_helper.to_array(plan.constants[name]) for name in inputs[1:]]
            scale = grids[node.input[0]].scale
            mean = means.get(node.input[0], ())
            inputs[1:] = builder.parameters(output, scale, mean, *arrays)
        elif node.op_type in WEIGHTED and inputs[0] != node.input[0]:
            # Between DQ and Q, onnxruntime would quantize the layer after all. A copy hides the DQ.
            builder.nodes.append(helper.make_node("Sum", inputs[:1], [f"{output}.input"]))
            inputs[0] = f"{output}.input"
        copy = helper.make_node(node.op_type, inputs, node.output, node.name, domain=node.domain)
        copy.attribute.extend(node.attribute)
        builder.nodes.append(copy)
        if selects and output != graph.output[0].name:
            grids[output] = grids[node.input[0]]
        for name in node.output:
            if name in grids:
                builder.quantize(name, grids[name])

    used = {name for node in builder.nodes for name in node.input}
    constants = builder.constants + [t for t in graph.initializer if t.name in used]
    return rebuilt(plan.model, builder.nodes, constants)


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
        integers = f"{name}.uint8"
        self.rounded[name] = f"{name}.rounded"
        self.nodes += [
            helper.make_node("QuantizeLinear", [name, *parameters], [integers]),
            helper.make_node("DequantizeLinear", [integers, *parameters], [self.rounded[name]]),
        ]

    def parameters(
        self,
        layer: str,
        input_scale: np.float32,
        input_means: Sequence[float],
        weights: NDArray[np.float32],
        bias: NDArray[np.float32] | None = None,
    ) -> list[str]:
        """Adds a layer's weights and bias as integers, and returns their dequantized names."""
        wide_bias = np.zeros(len(weights)) + (0 if bias is None else bias.ravel())
        integers, scales = quantize_weights(weights, least_scales(wide_bias, float(input_scale)))
        if len(input_means):
            wide_bias -= mean_errors(weights, integers, scales, np.array(input_means))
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
