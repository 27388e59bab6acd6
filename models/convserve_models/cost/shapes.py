"""An ONNX graph with the shape of every tensor, found without running it or reading its weights.

ONNX's whole-graph inference gives up at a computed Reshape before opset 14, and accepts layers that
don't fit their input. This module goes node by node, and evaluates the values that affect shapes.
"""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_node_outputs

from convserve_models.cost.layers import MisfitError, Shape, Size, check_fit
from convserve_models.errors import ModelError

_OLDEST_OPSET = 7  # As for onnxruntime.
_USUAL_CHANNELS = (1, 3, 4)
_SHAPED_BY_FLOATS = {"Range", "Resize", "Upsample"}
_MEASURING = {"Shape", "Size"}


def read_model(path: Path) -> onnx.ModelProto:
    """External weights stay on disk."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node:
        raise ModelError(
            f"{path} is not an ONNX model, or is truncated. Copy it again. If it is a PyTorch "
            "checkpoint, first convert it to a bundle with `convserve export`."
        )
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def label(node: NodeProto) -> str:
    return str(node.name or node.output[0])


class ShapedGraph:
    """A graph with one input, at its own size or at `size`. A dynamic batch size is set to 1."""

    def __init__(self, model: onnx.ModelProto, path: Path, size: Size | None = None) -> None:
        self.model, self.path = model, path
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.nodes: list[NodeProto] = []
        for node in model.graph.node:
            if node.op_type == "Constant" and "value" in (given := attributes(node)):
                self.stored[node.output[0]] = given["value"]
            elif node.domain != "ai.onnx.ml":  # These only attach labels to the output.
                self.nodes.append(node)
        self._opsets = {o.domain.removeprefix("ai.onnx"): o.version for o in model.opset_import}
        if self._opsets.get("", 0) < _OLDEST_OPSET:
            raise ModelError(
                f"{path} is older than ONNX opset {_OLDEST_OPSET}. Export it again, or upgrade it "
                "with onnx.version_converter."
            )
        self._makers = {name: node for node in self.nodes for name in node.output}
        self._values: dict[str, NDArray[Any]] = {}
        self.types = {
            name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for name, tensor in self.stored.items()
        }
        self.input, self.image_shape = self._sized_input(size)
        self.types[self.input.name] = self.input.type
        self.batch = self.shape(self.input.name)[0]
        self.from_image = {self.input.name}  # The tensors that depend on the pixels.
        for node in self.nodes:
            self._infer(node)
        if size:
            self._check_outputs()

    def shape(self, tensor: str) -> Shape:
        return tuple(dim.dim_value for dim in self.types[tensor].tensor_type.shape.dim)

    def element_type(self, tensor: str) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.types[tensor].tensor_type.elem_type)

    def value(self, tensor: str) -> NDArray[Any]:
        """Evaluates a tensor that does not depend on the pixels."""
        if tensor not in self._values:
            self._values[tensor] = self._evaluate(tensor)
        return self._values[tensor]

    def terms(self, product: NodeProto) -> int:
        """How many products are summed in each value of a matrix product."""
        return self.shape(product.input[0])[0 if attributes(product).get("transA") else -1]

    def _sized_input(self, size: Size | None) -> tuple[onnx.ValueInfoProto, Shape]:
        inputs = [value for value in self.model.graph.input if value.name not in self.stored]
        if len(inputs) != 1:
            raise ModelError(
                f"{self.path} has {len(inputs)} inputs. Export it with the images as its only "
                "input."
            )
        declared = inputs[0].type.tensor_type
        # Zero stands for a dynamic size.
        batch, *image = [max(dim.dim_value, 0) for dim in declared.shape.dim] or [0]
        is_image = len(image) == 3
        first = is_image and (image[0] in _USUAL_CHANNELS or image[2] not in _USUAL_CHANNELS)
        if first:
            image = [*image[1:], image[0]]
        if size and not is_image:
            raise MisfitError("its input has no height and width")
        image[:2] = size or image[:2]
        if not image or 0 in image:
            sizable = is_image and image[2]
            remedy = "Give one, as in --size 224" if sizable else "Export it with one"
            raise ModelError(f"{self.path} has no fixed input size. {remedy}.")
        dims = [batch or 1, *([image[2], *image[:2]] if first else image)]
        return helper.make_tensor_value_info(inputs[0].name, declared.elem_type, dims), tuple(image)

    def _infer(self, node: NodeProto) -> None:
        inputs = [name for name in node.input if name]
        if missing := [name for name in inputs if name not in self.types]:
            raise self._unknown(node, f"no earlier node produces its input {missing[0]}")
        version = self._opsets.get(node.domain, 0)
        if not onnx.defs.has(node.op_type, version, node.domain):
            raise self._unknown(node, "it is not a standard ONNX operator")
        shaping = {
            name: numpy_helper.from_array(self.value(name), name)
            for name in inputs
            if name not in self.from_image
            and len(self.shape(name)) <= 1
            and (self.element_type(name) == np.int64 or node.op_type in _SHAPED_BY_FLOATS)
        }
        if node.op_type == "Reshape" and node.input[1] in shaping:
            self._check_reshape(node)
        elif node.op_type in ("Gemm", "MatMul"):
            right = self.shape(node.input[1])[-2:]
            takes = right[-1 if attributes(node).get("transB") else 0]
            check_fit(label(node), takes, gets=self.terms(node))
        schema = onnx.defs.get_schema(node.op_type, version, node.domain)
        types = {name: self.types[name] for name in inputs}
        try:
            self.types |= infer_node_outputs(schema, node, types, shaping)
        except (InferenceError, ValidationError) as error:
            cause = str(error).partition("\n")[0]
            raise MisfitError(f"{label(node)} fails ({cause})") from error

        output = self.types.get(node.output[0], onnx.TypeProto()).tensor_type
        if not output.HasField("shape") or not all(
            d.HasField("dim_value") for d in output.shape.dim
        ):
            raise self._unknown(node, "its shape is only known when it runs")
        if node.op_type not in _MEASURING and self.from_image.intersection(inputs):
            self.from_image.update(name for name in node.output if name)

    def _evaluate(self, tensor: str) -> NDArray[Any]:
        if tensor in self.stored:
            return self._read(self.stored[tensor])
        node = self._makers[tensor]
        if node.op_type in _MEASURING:
            dims = np.array(self.shape(node.input[0]), np.int64)
            start, end = (attributes(node).get(key) for key in ("start", "end"))
            part = dims[start:end]
            return part if node.op_type == "Shape" else np.array(dims.prod())
        from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

        inputs = {name: self.value(name) for name in node.input if name}
        graph = helper.make_graph([node], "", [], [onnx.ValueInfoProto(name=tensor)])
        # The evaluator lacks the older versions of these, but the newest are supersets of them.
        newest = node.op_type in ("QuantizeLinear", "DequantizeLinear")
        opsets = {"": onnx.defs.onnx_opset_version()} if newest else self._opsets
        try:
            (value,) = ReferenceEvaluator(graph, opsets).run(None, inputs)
        except RuntimeError as error:
            raise self._unknown(node, "onnx can't compute its value") from error
        return np.asarray(value)

    def _read(self, tensor: TensorProto) -> NDArray[Any]:
        try:
            return numpy_helper.to_array(tensor, str(self.path.parent))
        except (OSError, ValidationError, ValueError) as error:
            raise ModelError(
                f"The data of {self.path} can't be read: {str(error).rstrip('.')}. Copy the model "
                "again, with its data file beside it."
            ) from error

    def _check_reshape(self, node: NodeProto) -> None:
        source, target = self.shape(node.input[0]), self.value(node.input[1]).tolist()
        fixed = prod(side or prod(source[axis : axis + 1]) for axis, side in enumerate(target))
        if fixed > 0 or prod(source) % (fixed or 1):  # It is negative if one size is -1.
            check_fit(label(node), takes=abs(fixed), gets=prod(source))

    def _check_outputs(self) -> None:
        """Catches a Reshape to [-1, n] that silently turns a larger image into several."""
        for output in self.model.graph.output:
            shape = self.shape(output.name) if output.name in self.types else ()
            if len(shape) == 2 and shape[0] != self.batch:
                times = shape[0] / self.batch
                raise MisfitError(
                    f"its dense head would get {times:g} times as many values as it takes"
                )

    def _unknown(self, node: NodeProto, cause: str) -> ModelError:
        return ModelError(
            f"{self.path} can't be counted past {label(node)} ({node.op_type}): {cause}. Inspect "
            "a plain export of the network, in float or QDQ form and without control flow."
        )
