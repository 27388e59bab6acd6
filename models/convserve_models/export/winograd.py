"""A faster FP32 graph for CPUs: wide 3x3 convolutions by Winograd's F(4x4, 3x3), in plain ONNX.

A 4x4 tile of outputs takes 36 multiplications in place of 144, once the inputs and the weights are
transformed (Lavin and Gray, 2016). The weights are transformed as the graph loads, so it shares the
bundle's weights file. Between such layers a tensor stays in the order in which it was computed.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from convserve_models.export.graph.rewriting import attribute, prune, rebuilt
from convserve_models.export.timing import milliseconds
from convserve_models.export.writer import BundleWriter, synthetic_images
from convserve_models.inference.network import logit_distance
from convserve_models.inference.session import LOGITS
from convserve_models.progress import Progress

# With fewer channels, the transforms cost more than they save. With fewer pixels, so does reading
# the transformed weights, which are four times as large.
_MIN_CHANNELS, _MIN_SIDE = 128, 14
_MIN_SPEEDUP = 1.15  # The gain must make up for more memory and a longer load time.
_IMAGES = 3

_TILE, _SPAN = 4, 6
_POINTS = np.array([0, 1, -1, 2, -0.5])  # And infinity. These lose less precision than +-2.


def _evaluating(terms: int) -> NDArray[np.float64]:
    """The matrix that maps a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _in_two_dimensions(matrix: NDArray[Any]) -> NDArray[np.float32]:
    return np.kron(matrix, matrix).astype(np.float32)


_FOR_INPUTS = _in_two_dimensions(np.linalg.inv(_evaluating(_SPAN)).T)
_FOR_WEIGHTS = _in_two_dimensions(_evaluating(3))
# The last row gives the zeros that pad the next layer.
_FOR_OUTPUTS = np.pad(_in_two_dimensions(_evaluating(_TILE).T), [(0, 1), (0, 0)])


class _Rows(NamedTuple):
    """A tensor as [rows, batch, channels]. Its last row is zero."""

    name: str
    places: NDArray[np.intp]  # [height, width]: the row of each pixel.


def add_winograd(writer: BundleWriter, progress: Progress) -> None:
    """Adds the Winograd graph if it matches the ordinary one, and is faster on this machine."""
    variant = writer.variants["fp32"]
    graph = onnx.load(writer.folder / variant.pixels_graph, load_external_data=False)
    if not (rewritten := with_winograd(graph)):
        return
    pixels = synthetic_images(_IMAGES, writer.classifier.preprocessing)
    plain = writer.predictor("fp32", threads=1)
    (file := writer.folder / "model.cpu.onnx").write_bytes(rewritten.SerializeToString())
    writer.variants["fp32"] = replace(variant, cpu_graph=file.name)
    faster = writer.predictor("fp32", threads=1)
    reference = plain.run(pixels)[LOGITS]
    allowed = variant.tolerance / 10
    distance = np.max(
        [logit_distance(run(pixels)[LOGITS], reference) for run in (faster.run, faster.run_each)]
    )
    before, after = milliseconds(*(partial(each.run, pixels[:2]) for each in (plain, faster)))
    if distance <= allowed and before / after >= _MIN_SPEEDUP:
        progress.say(
            f"Winograd convolutions make FP32 {before / after:.2f}x as fast on this CPU. They "
            f"change the logits by {distance:.1e}, and {allowed:.0e} is allowed."
        )
    else:
        writer.variants["fp32"] = variant
        file.unlink()


def with_winograd(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Returns the rewritten model, or None if no layer would benefit."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inferred = [*model.graph.input, *onnx.shape_inference.infer_shapes(model).graph.value_info]
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in inferred}
    shapes |= {tensor.name: [*tensor.dims] for tensor in model.graph.initializer}
    builder = _Builder()
    rows: dict[str, _Rows] = {}
    for node in model.graph.node:
        source = node.input[0] if node.input else ""
        output = node.output[0]
        if constants.issuperset(node.input[1:]) and _benefits(node, shapes):
            before = rows.get(source) or builder.to_rows(source, *shapes[source][2:])
            rows[output] = builder.convolve(before, shapes[node.input[1]], *node.input[1:])
        elif source in rows and node.op_type == "Relu":
            rows[output] = rows[source]._replace(name=builder.add("Relu", rows[source].name))
        elif source in rows and _is_2x2_max_pool(node):
            rows[output] = builder.pool(rows[source])
        else:
            builder.nodes.append(node)
            continue
        builder.to_planes(rows[output], output)  # It is pruned unless another layer reads it.
    if not rows:
        return None
    faster = rebuilt(model, builder.nodes, [*model.graph.initializer, *builder.constants])
    prune(faster.graph)
    return faster


def _benefits(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> bool:
    if node.op_type != "Conv" or not all(name in shapes for name in node.input):
        return False
    image, weights = (shapes[name] for name in node.input[:2])
    return (
        weights[2:] == [3, 3]
        and min(weights[:2]) >= _MIN_CHANNELS
        and min(image[2:]) >= _MIN_SIDE
        and attribute(node, "pads", []) == [1] * 4
        and attribute(node, "group", 1) == 1
        and all(attribute(node, name, [1, 1]) == [1, 1] for name in ("strides", "dilations"))
    )


def _is_2x2_max_pool(node: onnx.NodeProto) -> bool:
    return (
        node.op_type == "MaxPool"
        and len(node.output) == 1
        and attribute(node, "kernel_shape", []) == attribute(node, "strides", []) == [2, 2]
        and attribute(node, "dilations", [1, 1]) == [1, 1]
        and attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"
        and not any([*attribute(node, "pads", []), attribute(node, "ceil_mode", 0)])
    )


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node and returns its output. Each input is a tensor's name or a constant value."""
        output = f"winograd.{len(self.nodes)}"
        names = []
        for place, value in enumerate(inputs):
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(np.array(value), f"{output}.{place}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def to_rows(self, planes: str, height: int, width: int) -> _Rows:
        flat = self.add("Transpose", self.add("Reshape", planes, [0, 0, -1]), perm=[0, 2, 1])
        by_pixel = self.add("Transpose", self.add("Pad", flat, [0, 0, 0, 0, 1, 0]), perm=[1, 0, 2])
        return _Rows(by_pixel, np.arange(height * width).reshape(height, width))

    def to_planes(self, rows: _Rows, name: str) -> None:
        self.add("Transpose", self.add("Gather", rows.name, rows.places), perm=[2, 3, 0, 1])
        self.nodes[-1].output[0] = name

    def convolve(self, rows: _Rows, shape: list[int], weights: str, bias: str = "") -> _Rows:
        height, width = rows.places.shape
        filters, channels = shape[:2]
        margins = [(1, 1 + -side % _TILE) for side in (height, width)]
        padded = np.pad(rows.places, margins, constant_values=-1)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (_SPAN, _SPAN))[::_TILE, ::_TILE]
        down, across = windows.shape[:2]
        points, outputs = _SPAN**2, len(_FOR_OUTPUTS)

        taps = self.add("Reshape", self.add("Transpose", weights, perm=[2, 3, 1, 0]), [9, -1])
        kernels = self.add("Reshape", self.add("MatMul", _FOR_WEIGHTS, taps), [points, -1, filters])
        tiles = self.add("Gather", rows.name, windows.reshape(-1, points).T)
        values = self.add("MatMul", _FOR_INPUTS, self.add("Reshape", tiles, [points, -1]))
        products = self.add("MatMul", self.add("Reshape", values, [points, -1, channels]), kernels)
        result = self.add("MatMul", _FOR_OUTPUTS, self.add("Reshape", products, [points, -1]))
        if bias:
            not_padding = np.float32(_FOR_OUTPUTS.any(axis=1)).reshape(-1, 1, 1)
            result = self.add("Reshape", result, [outputs, -1, filters])
            result = self.add("Add", result, self.add("Mul", not_padding, bias))
        result = self.add("Reshape", result, [outputs * down * across, -1, filters])
        places = np.arange(_TILE**2 * down * across).reshape(_TILE, _TILE, down, across)
        in_order = places.transpose(2, 0, 3, 1).reshape(down * _TILE, -1)
        return _Rows(result, in_order[:height, :width])

    def pool(self, rows: _Rows) -> _Rows:
        height, width = (side // 2 for side in rows.places.shape)
        corners = (rows.places[y::2, x::2][:height, :width] for y, x in np.ndindex(2, 2))
        gathered = [self.add("Gather", rows.name, [*corner.ravel(), -1]) for corner in corners]
        return _Rows(self.add("Max", *gathered), np.arange(height * width).reshape(height, width))
