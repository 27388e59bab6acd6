"""Loads a classifier from an ONNX file. Nothing here needs torch."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.errors import ModelError, summary
from convserve_models.export.classifier import USUAL_ADVICE, Classifier, SourceOptions, own_source
from convserve_models.export.graph.plain import OPSET
from convserve_models.export.graph.rewriting import prune, put_in_front, rename
from convserve_models.export.preprocessing import PreprocessingOptions
from convserve_models.inference.session import Floats
from convserve_models.progress import Progress
from convserve_proto.files.class_names import NAME_KEYS, parse_class_names
from convserve_proto.files.errors import DatasetError

_IR_VERSION = 10
_FLOAT, _UINT8 = "tensor(float)", "tensor(uint8)"
_QUANTIZED = {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}


def onnx_classifier(path: Path, options: SourceOptions, progress: Progress) -> Classifier:
    if options.weights:
        raise ModelError("An ONNX file contains its own weights. Leave out --weights.")
    network = OnnxNetwork(path)
    recipe = network.completed(options.preprocessing).resolve(None, str(path))
    classifier = options.classifier(network, recipe, own_source("onnx", path))
    metadata = network.metadata if options.labels is None else {}
    for key in (key for key in NAME_KEYS if key in metadata):
        with contextlib.suppress(DatasetError):
            if len(names := parse_class_names(metadata[key], path)) == len(classifier.labels):
                progress.say(f"Using the class names under {key!r} in the file's metadata.")
                return dataclasses.replace(classifier, labels=names)
        progress.say(
            f"{key!r} in the file's metadata does not have one name for each class. To name the "
            "classes, add --labels."
        )
    return classifier


class OnnxNetwork:
    """`run` uses the unmodified file, so that it checks every change that export makes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.reference = path.name
        if not path.is_file():
            raise ModelError(f"There is no file {path}. Check the path.")
        self._session = self._open(path)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in (_FLOAT, _UINT8):
            takes = ", ".join(map(_described, inputs)) or "no input"
            raise ModelError(
                f"{path} takes {takes}. convserve needs one input, a batch of float32 or uint8 "
                "images."
            )
        scores = [value.name for value in outputs if value.type == _FLOAT]
        if len(scores) != 1 and "logits" not in scores:
            gives = ", ".join(map(_described, outputs))
            raise ModelError(
                f"{path} gives {gives}. convserve needs one float32 output, or one named logits. "
                "onnx.utils.extract_model can drop the others."
            )
        self._input = inputs[0]
        self._output = "logits" if "logits" in scores else scores[0]

        batch, *sides = (n if isinstance(n, int) and n > 0 else None for n in self._input.shape)
        if (sides[0] in (1, 3)) == (sides[2] in (1, 3)) and any(sides):
            raise ModelError(
                f"{path} takes {_described(self._input)}. convserve needs 1 or 3 channels, on the "
                "second axis or the last."
            )
        self._batch = batch or 1
        self._channels_last = sides[2] in (1, 3)
        self._channels = sides.pop(2 if self._channels_last else 0)
        self._height, self._width = sides
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.advice = (
            f"The file has a fixed batch size of {batch}, which export could not make dynamic. "
            "Create the file again with a dynamic batch axis."
            if batch
            else USUAL_ADVICE
        )

    def completed(self, options: PreprocessingOptions) -> PreprocessingOptions:
        """Fills in the options that the file's input determines."""
        size = (self._height, self._width) if self._height and self._width else None
        options = dataclasses.replace(
            options, size=options.size or size, channels=options.channels or self._channels
        )
        if self._input.type == _FLOAT:
            return options
        divisor = [std * 255 / options.pixel_max for std in options.std or ()]
        if any(options.mean or ()) or not np.allclose(divisor, 1):
            raise ModelError(
                f"{self._path} takes uint8 pixels and normalizes them itself. Leave out --mean and "
                "--std."
            )
        return dataclasses.replace(options, mean=(0,), std=(1,), pixel_max=255)

    def run(self, image: Floats) -> Floats:
        batch = image.repeat(self._batch, axis=0)
        batch = batch.transpose(0, 2, 3, 1) if self._channels_last else batch
        fed = batch.round().astype(np.uint8) if self._input.type == _UINT8 else batch
        scores: Floats = self._session.run([self._output], {self._input.name: fed})[0]
        return scores[:1] if self._batch > 1 else scores

    def record_layers(self, recipe: Preprocessing, folder: Path) -> None:
        """Writes nothing, since only the graph is known."""

    def to_onnx(self, recipe: Preprocessing) -> onnx.ModelProto:
        model = self._load()
        graph = model.graph
        for name in ("input", "pixels"):  # Free the names that the bundle uses.
            rename(graph, name, f"{name}.source")
        rename(graph, graph.input[0].name, "input")
        if self._channels_last:
            put_in_front(graph, "Transpose", perm=[0, 2, 3, 1])
        if self._input.type == _UINT8:
            put_in_front(graph, "Cast", to=TensorProto.UINT8)
            put_in_front(graph, "Round")
        shape = ["batch", recipe.channels, recipe.height, recipe.width]
        graph.input[0].CopyFrom(helper.make_tensor_value_info("input", TensorProto.FLOAT, shape))

        model = self._folded(model)
        _make_batch_dynamic(model, self._batch)
        _forget_shapes(model.graph)
        return onnx.shape_inference.infer_shapes(model)

    def _load(self) -> onnx.ModelProto:
        """Loads the model with one input and one output, at the bundle's opset or a later one."""
        model = onnx.load(self._path)
        if any(node.op_type in _QUANTIZED for node in model.graph.node):
            raise ModelError(
                f"{self._path} is already quantized. Export the float model, and add --calibrate "
                "for an int8 variant that is checked against it."
            )
        model.ir_version = max(
            model.ir_version, _IR_VERSION
        )  # Early versions list weights as inputs.
        if next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")) < OPSET:
            try:
                model = onnx.version_converter.convert_version(model, OPSET)
            except Exception as error:  # Its errors share no base class.
                raise ModelError(
                    f"{self._path} can't be upgraded to opset {OPSET}: {summary(error)}. Export it "
                    "again at a later opset."
                ) from error
        graph = model.graph
        for values, name in ((graph.input, self._input.name), (graph.output, self._output)):
            kept = next(value for value in values if value.name == name)
            del values[:]
            values.append(kept)
        _forget_shapes(graph)
        prune(graph)
        return model

    def _folded(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Folds constants, BatchNorm and biases into the layers, using only standard operators."""
        with tempfile.TemporaryDirectory() as scratch:
            self._open(model.SerializeToString(), saved := Path(scratch, "folded.onnx"))
            model = onnx.load(saved)
        domains = {node.domain for node in model.graph.node} | {""}
        opsets = [opset for opset in model.opset_import if opset.domain in domains]
        del model.opset_import[:]
        model.opset_import.extend(opsets)
        for tensor in model.graph.initializer:
            if not tensor.raw_data:  # Only raw tensors go into the weights file.
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
        return model

    def _open(self, model: Path | bytes, saved: Path | None = None) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised, and need not be printed as well.
        # Higher levels write operators that only this CPU and this onnxruntime have.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(saved or "")
        try:
            return onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its errors share no base class.
            raise ModelError(
                f"onnxruntime can't load {self._path}: {summary(error)}. Check that the file is "
                "complete, and that any external data file is in the same folder."
            ) from error


def _described(value: onnxruntime.NodeArg) -> str:
    """Describes an input or an output, as in "x (float, N x 3 x 224 x 224)"."""
    kind = value.type.removeprefix("tensor(").removesuffix(")") if value.shape else value.type
    shape = " x ".join(str(side or "?") for side in value.shape)
    return f"{value.name} ({kind}, {shape})" if shape else f"{value.name} ({kind})"


def _forget_shapes(graph: onnx.GraphProto) -> None:
    """Removes the stored shapes, which may be valid for only one batch size."""
    graph.ClearField("value_info")
    graph.output[0].type.tensor_type.ClearField("shape")


def _make_batch_dynamic(model: onnx.ModelProto, batch: int) -> None:
    """Exporters hard-code their example's sizes in each Reshape, with the batch in the first."""
    graph = model.graph
    axis = graph.input[0].type.tensor_type.shape.dim[0]
    axis.dim_value = batch
    _forget_shapes(graph)
    inferred = onnx.shape_inference.infer_shapes(model).graph
    axis.dim_param = "batch"
    shapes = {
        value.name: [side.dim_value for side in value.type.tensor_type.shape.dim]
        for value in (*inferred.value_info, *inferred.output)
    }
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).tolist()
            if not shape or not (shape[0] == batch or (min(shape) > 0 and shape[0] % batch == 0)):
                continue
            if (known := shapes.get(node.output[0])) and all(known):
                shape = known  # This has no -1, which leaves that free for the first size.
            shape[0] = 0 if -1 in shape else -1  # 0 copies the input's size.
            node.ClearField("attribute")  # The only attribute, allowzero, would prevent that.
            node.input[1] = f"{node.output[0]}.shape"
            graph.initializer.append(numpy_helper.from_array(np.array(shape), node.input[1]))
