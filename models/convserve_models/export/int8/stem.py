"""Runs the first convolution directly on the uint8 pixels.

The normalization is folded into its weights, so the input is neither converted nor rounded. Since
onnxruntime's fast kernel takes channels in groups of four, four neighboring pixels are read as one.
Each position then gives several neighboring outputs, which are already in the correct memory order.
"""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.export.graph.forms import pixels_input, with_pixel_entry
from convserve_models.export.graph.rewriting import attribute, prune, rebuilt
from convserve_models.export.int8.plan import Plan
from convserve_models.export.int8.weights import least_scales, quantize_weights

_CHANNELS_AT_ONCE = 4
_TO_PLANES, _FROM_PLANES = [0, 3, 1, 2], [0, 2, 3, 1]


def with_pixel_stem(
    plan: Plan, quantized: onnx.ModelProto, recipe: Preprocessing
) -> onnx.ModelProto:
    """Adds the "pixels" input. Without a plain first convolution, it uses `with_pixel_entry`."""
    readers = plan.readers[plan.model.graph.input[0].name]
    if len(readers) != 1 or not _is_plain(stem := readers[0], plan):
        return with_pixel_entry(quantized, recipe)

    weights, *bias = (numpy_helper.to_array(plan.constants[name]) for name in stem.input[1:])
    filters, channels, *kernel = weights.shape
    down, across = attribute(stem, "strides", [1, 1])
    top, left, bottom, right = attribute(stem, "pads", [0] * 4)
    rows = (top + recipe.height + bottom - kernel[0]) // down + 1
    columns = (left + recipe.width + right - kernel[1]) // across + 1
    pack = math.lcm(_CHANNELS_AT_ONCE, across)  # The number of pixels that are read as one.
    phases = pack // across  # The number of outputs that they give.
    reach = math.ceil((pack - across + kernel[1]) / pack)
    positions = math.ceil(columns / phases)
    width = max(positions - 1 + reach, math.ceil((left + recipe.width) / pack)) * pack
    spare_columns = (width // pack - reach + 1) * phases - columns

    # The network pads its normalized input with zeros, which is the mean color.
    mean, std = (255 * np.array(values) for values in (recipe.mean, recipe.std))
    frame = np.tile(mean.round().astype(np.uint8), (top + recipe.height + bottom, width, 1))
    frame[top : top + recipe.height, left : left + recipe.width] = 0
    integers, scales, offsets = _parameters(weights, bias[0] if bias else 0, mean, std)
    packed = np.zeros((phases, filters, kernel[0], reach * pack, channels), np.int8)
    for phase in range(phases):
        start = phase * across
        packed[phase, :, :, start : start + kernel[1]] = integers.transpose(0, 2, 3, 1)
    packed = packed.reshape(phases * filters, kernel[0], reach, -1).transpose(_TO_PLANES)

    after = width - left - recipe.width
    constants = {
        "rows": np.array([0, recipe.height, -1]),
        "pads": np.array([0, top, left * channels, 0, bottom, after * channels]),
        "frame": frame.reshape(len(frame), -1),
        "packs": np.array([0, len(frame), -1, pack * channels]),
        "scale": np.array(1, np.float32),
        "zero_point": np.array(0, np.uint8),
        "weights": packed,
        "weights.scale": np.tile(scales, phases),
        "weights.zero_point": np.zeros(phases * filters, np.int8),
        "bias": np.tile(offsets, phases),
        "columns": np.array([0, rows, -1, filters]),
        "starts": np.array([0]),
        "ends": np.array([columns]),
        "axes": np.array([2]),
    }
    result = plan.rectified(stem.output[0])
    grid = f"{result}.scale", f"{result}.zero_point"
    parameters = "scale", "zero_point", "weights", "weights.scale", "weights.zero_point"
    steps: list[tuple[str, tuple[str, ...], dict[str, Any]]] = [
        ("Reshape", ("rows",), {}),
        ("Pad", ("pads",), {}),
        ("Add", ("frame",), {}),
        ("Reshape", ("packs",), {}),
        ("Transpose", (), {"perm": _TO_PLANES}),
        ("QLinearConv", (*parameters, *grid, "bias"), {"strides": [down, 1]}),
        ("Transpose", (), {"perm": _FROM_PLANES}),
        ("Reshape", ("columns",), {}),
        *([("Slice", ("starts", "ends", "axes"), {})] if spare_columns else []),
        ("Transpose", (), {"perm": _TO_PLANES}),
    ]
    tensors = ["pixels", *(f"pixels.{n}" for n in range(1, len(steps))), f"{result}.uint8"]
    nodes = []
    for n, (operator, names, attributes) in enumerate(steps):
        inputs = [f"pixels.{name}" if name in constants else name for name in names]
        nodes.append(
            helper.make_node(operator, [tensors[n], *inputs], [tensors[n + 1]], **attributes)
        )
    nodes += [node for node in quantized.graph.node if node.output[0] != tensors[-1]]
    added = [numpy_helper.from_array(value, f"pixels.{name}") for name, value in constants.items()]
    model = rebuilt(quantized, nodes, [*quantized.graph.initializer, *added])
    model.graph.input[0].CopyFrom(pixels_input(recipe))
    prune(model.graph)
    return model


def _is_plain(node: onnx.NodeProto, plan: Plan) -> bool:
    return (
        node.op_type == "Conv"
        and node.output[0] in plan.integer_layers
        and plan.rectified(node.output[0]) in plan.activations
        and attribute(node, "group", 1) == 1
        and attribute(node, "dilations", [1, 1]) == [1, 1]
        and attribute(node, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
    )


def _parameters(
    weights: NDArray[np.float32],
    bias: NDArray[np.float32] | float,
    mean: NDArray[np.float64],
    std: NDArray[np.float64],
) -> tuple[NDArray[np.int8], NDArray[np.float32], NDArray[np.int32]]:
    """Returns integer weights for raw pixels, their scales, and the bias in units of the scales."""
    raw = (weights / std[:, np.newaxis, np.newaxis]).astype(np.float32)
    wide_bias = np.zeros(len(raw)) + bias
    integers, scales = quantize_weights(raw, least_scales(wide_bias, 1), shifting=True)
    offsets = wide_bias / scales - integers.sum(axis=(2, 3)) @ mean
    return integers, scales, offsets.round().astype(np.int32)
