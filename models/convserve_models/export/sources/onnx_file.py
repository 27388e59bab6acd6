"""A classifier that is an ONNX file already. Nothing here needs torch."""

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
        raise ModelError("An ONNX file holds its own weights. Leave out --weights.")
    network = OnnxNetwork(path)
    recipe = network.completed(options.preprocessing).resolve(None, str(path))
    classifier = options.classifier(network, recipe, own_source("onnx", path))
    metadata = network.metadata if options.labels is None else {}
    for key in (key for key in NAME_KEYS if key in metadata):
        with contextlib.suppress(DatasetError):
            if len(names := parse_class_names(metadata[key], path)) == len(classifier.labels):
                progress.say(f"Taking the class names from the file's metadata, under {key!r}.")
                return dataclasses.replace(classifier, labels=names)
        progress.say(
            f"The file's metadata has {key!r}, but not a name for each class. Add --labels."
        )
    return classifier


class OnnxNetwork:
    """Its answers come from the file as it is, so that they check every change made to it."""

    def __init__(self, path: Path) -> None:
        self._path, self.reference = path, path.name
        if not path.is_file():
            raise ModelError(f"There is no file {path}. Check the path.")
        self._session = self._open(path)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in (_FLOAT, _UINT8):
            takes = ", ".join(f"{value.name} {value.type} {value.shape}" for value in inputs)
            raise ModelError(
                f"{path} takes {takes}. convserve needs one input, a batch of float32 or uint8 "
                "images."
            )
        scores = [value.name for value in outputs if value.type == _FLOAT]
        if len(scores) != 1 and "logits" not in scores:
            gives = ", ".join(f"{value.name} {value.type}" for value in outputs)
            raise ModelError(
                f"{path} gives {gives}. convserve needs one float32 output, or one named logits. "
                "onnx.utils.extract_model can drop the others."
            )
        self._input, self._output = inputs[0], "logits" if "logits" in scores else scores[0]

        batch, *sides = (n if isinstance(n, int) and n > 0 else None for n in self._input.shape)
        if (sides[0] in (1, 3)) == (sides[2] in (1, 3)) and any(sides):
            raise ModelError(
                f"{path} takes {self._input.shape}. convserve needs 1 or 3 channels, on the "
                "second axis or the last."
            )
        self._batch, self._channels_last = batch or 1, sides[2] in (1, 3)
        self._channels = sides.pop(2 if self._channels_last else 0)
        self._height, self._width = sides
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.advice = (
            f"The file is made for a batch size of {batch}, which could not be freed. Export it "
            "again with a dynamic batch axis."
            if batch
            else USUAL_ADVICE
        )

    def completed(self, options: PreprocessingOptions) -> PreprocessingOptions:
        """With what the file's input settles."""
        size = (self._height, self._width) if self._height and self._width else None
        options = dataclasses.replace(
            options, size=options.size or size, channels=options.channels or self._channels
        )
        if self._input.type == _FLOAT:
            return options
        divisor = [std * 255 / options.pixel_max for std in options.std or ()]
        if any(options.mean or ()) or not np.allclose(divisor, 1):
            raise ModelError(f"{self._path} takes uint8 pixels. Leave out --mean and --std.")
        return dataclasses.replace(options, mean=(0,), std=(1,), pixel_max=255)

    def run(self, image: Floats) -> Floats:
        batch = image.repeat(self._batch, axis=0)
        batch = batch.transpose(0, 2, 3, 1) if self._channels_last else batch
        fed = batch.round().astype(np.uint8) if self._input.type == _UINT8 else batch
        scores: Floats = self._session.run([self._output], {self._input.name: fed})[0]
        return scores[:1] if self._batch > 1 else scores

    def record_layers(self, recipe: Preprocessing, folder: Path) -> None:
        """The graph is all that there is."""

    def to_onnx(self, recipe: Preprocessing) -> onnx.ModelProto:
        model = self._load()
        graph = model.graph
        for name in ("input", "pixels"):  # The bundle's own names.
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
        _free_the_batch(model, self._batch)
        _forget_shapes(model.graph)
        return onnx.shape_inference.infer_shapes(model)

    def _load(self) -> onnx.ModelProto:
        """With one input and one output, at the bundle's opset or a later one."""
        model = onnx.load(self._path)
        if any(node.op_type in _QUANTIZED for node in model.graph.node):
            raise ModelError(
                f"{self._path} is quantized already. Export the float model, and add --calibrate "
                "for an int8 variant that is checked against it."
            )
        model.ir_version = max(model.ir_version, _IR_VERSION)  # Early ones list weights as inputs.
        if next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")) < OPSET:
            try:
                model = onnx.version_converter.convert_version(model, OPSET)
            except Exception as error:  # Its errors share no base class.
                raise ModelError(
                    f"{self._path} can't be raised to opset {OPSET}: {summary(error)}. Export it "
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
        """With constants, BatchNorm and biases folded into the layers, in standard operators."""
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
                "whole, and that any file of external data lies beside it."
            ) from error


def _forget_shapes(graph: onnx.GraphProto) -> None:
    """Those in the file may hold for one batch size alone."""
    graph.ClearField("value_info")
    graph.output[0].type.tensor_type.ClearField("shape")


def _free_the_batch(model: onnx.ModelProto, batch: int) -> None:
    """Exporters write their example's sizes into each Reshape, the batch in the first of them."""
    graph, axis = model.graph, model.graph.input[0].type.tensor_type.shape.dim[0]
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
                shape = known  # With no -1 left, the first size can be that.
            shape[0] = 0 if -1 in shape else -1  # 0 copies the input's size.
            node.ClearField("attribute")  # Its only one, allowzero, would stop that.
            node.input[1] = f"{node.output[0]}.shape"
            graph.initializer.append(numpy_helper.from_array(np.array(shape), node.input[1]))
