"""A tiny model whose answers are known, made with no torch. Its class is the picture's redness."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.export import export_bundle
from convserve_models.export.classifier import SourceOptions
from convserve_models.export.preprocessing import PreprocessingOptions
from convserve_models.export.sources.onnx_file import onnx_classifier
from convserve_models.progress import Progress

SHADES = 64
SHADE_RECIPE = Preprocessing(
    height=16,
    width=16,
    channels=3,
    fit="squash",
    interpolation="bilinear",
    mean=(0.0, 0.0, 0.0),
    std=(1.0, 1.0, 1.0),
)


def shade_weights():
    """Of a 1x1 convolution, and of a dense layer with its bias."""
    red, dense = np.zeros((4, 3, 1, 1), np.float32), np.zeros((SHADES, 4), np.float32)
    centres = np.arange(SHADES, dtype=np.float32) + 0.5
    red[0, 0] = 255 / 4
    dense[:, 0] = 2 * centres  # -(x - c)**2, less the x**2 common to all.
    return red, dense, -(centres**2)


def export_shades(out, *, gain=1, order=range(SHADES), size=16, **options):
    """`gain` makes it see pictures as redder, and `order` rearranges its classes."""
    red, dense, bias = shade_weights()
    weights = {
        "red": red * np.float32(gain),
        "dense": dense[list(order)],
        "bias": bias[list(order)],
    }
    nodes = [
        helper.make_node("Conv", ["x", "red"], ["map"]),
        helper.make_node("Relu", ["map"], ["rectified"]),
        helper.make_node("GlobalAveragePool", ["rectified"], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["flat"]),
        helper.make_node("Gemm", ["flat", "dense", "bias"], ["y"], transB=1),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, size, size])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", len(order)])
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "shades", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    out.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, file := out.with_suffix(".onnx"))
    labels = [f"shade {n}" for n in order]
    source = SourceOptions(labels=labels, preprocessing=PreprocessingOptions(preset="unit"))
    options = {"progress": Progress()} | options
    export_bundle(onnx_classifier(file, source, Progress()), out, name="shades", **options)
    file.unlink()
    return out
