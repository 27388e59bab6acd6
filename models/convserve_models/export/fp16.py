"""Adds the fp16 variant for GPUs, which is a graph that casts the FP32 weights as it loads."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from convserve_models.errors import ModelError
from convserve_models.export.graph.rewriting import attribute, rebuilt
from convserve_models.export.writer import TOLERANCES, BundleWriter, synthetic_images
from convserve_models.inference.network import logit_distance
from convserve_models.inference.session import LOGITS
from convserve_models.progress import Progress

_IMAGES = 4
# The margin is there because real images may give larger activations than synthetic ones.
_LARGEST_ACTIVATION = float(np.finfo(np.float16).max) / 8


def add_fp16(writer: BundleWriter, progress: Progress) -> None:
    """Checks for overflow and rounding errors on the CPU. A server checks its own GPU later."""
    plain = onnx.load(writer.folder / writer.variants["fp32"].plain_graph, load_external_data=False)
    layers = [node.output[0] for node in plain.graph.node]
    writer.add_graphs("fp16", _halved(plain), weights=writer.variants["fp32"].weights)

    pixels = synthetic_images(_IMAGES, writer.classifier.preprocessing)
    reference = writer.predictor("fp32").run_each(pixels)[LOGITS]
    try:
        outputs = writer.predictor("fp16", outputs=layers).run(pixels)
    except ModelError:
        progress.say("No fp16 variant: some of the network's operators support only FP32.")
        writer.remove("fp16")
        return
    peak = np.max([np.abs(v.astype(np.float32)).max(initial=0) for v in outputs.values()])
    distance = logit_distance(outputs[LOGITS], reference)
    allowed = TOLERANCES["fp16"] / 2
    if not peak <= _LARGEST_ACTIVATION:
        progress.say(
            f"No fp16 variant: activations reach {peak:.3g}, which is too close to fp16's limit of "
            "65504."
        )
    elif not distance <= allowed:
        progress.say(
            f"No fp16 variant: its logits differ from FP32's by {distance:.2g}, and only "
            f"{allowed:g} is allowed."
        )
    else:
        progress.say(
            f"fp16's logits differ from FP32's by {distance:.1e}, and {allowed:g} is allowed."
        )
        return
    writer.remove("fp16")


def _halved(plain: onnx.ModelProto) -> onnx.ModelProto:
    """Converts all but the last layer, where fp16's coarse steps would make large logits tie."""
    graph = plain.graph
    nodes = []
    in_fp32 = {t.name for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    in_fp32.add(graph.input[0].name)
    other_types = {tensor.name for tensor in graph.initializer} - in_fp32
    casts = set()
    for node in graph.node:
        last = node.output[0] == graph.output[0].name
        if node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.FLOAT and not last:
            next(a for a in node.attribute if a.name == "to").i = TensorProto.FLOAT16
        for place, name in enumerate(node.input):
            if name and name not in other_types and (name in in_fp32) != last:
                node.input[place] = cast = f"{name}.{'fp32' if last else 'fp16'}"
                if cast not in casts:
                    kind = TensorProto.FLOAT if last else TensorProto.FLOAT16
                    nodes.append(helper.make_node("Cast", [name], [cast], to=kind))
                    casts.add(cast)
        nodes.append(node)
    return rebuilt(plain, nodes, graph.initializer)
