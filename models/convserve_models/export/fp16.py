"""Adding the fp16 variant, for GPUs: a graph that casts the FP32 weights file as it loads."""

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
# Real pictures may drive a layer harder than the synthetic ones do.
_LARGEST_ACTIVATION = float(np.finfo(np.float16).max) / 8


def add_fp16(writer: BundleWriter, progress: Progress) -> None:
    """The CPU can show overflow and rounded weights. A server checks its own GPU's answers."""
    plain = onnx.load(writer.folder / writer.variants["fp32"].plain_graph, load_external_data=False)
    layers = [node.output[0] for node in plain.graph.node]
    writer.add_graphs("fp16", _halved(plain), weights=writer.variants["fp32"].weights)

    pixels = synthetic_images(_IMAGES, writer.classifier.preprocessing)
    reference = writer.predictor("fp32").run_each(pixels)[LOGITS]
    try:
        outputs = writer.predictor("fp16", outputs=layers).run(pixels)
    except ModelError:
        progress.say("No fp16 variant: some of the network's operators take only FP32.")
        writer.remove("fp16")
        return
    peak = np.max([np.abs(v.astype(np.float32)).max(initial=0) for v in outputs.values()])
    distance, allowed = logit_distance(outputs[LOGITS], reference), TOLERANCES["fp16"] / 2
    if not peak <= _LARGEST_ACTIVATION:
        progress.say(f"No fp16 variant: activations reach {peak:.3g}, too near its limit of 65504.")
    elif not distance <= allowed:
        progress.say(
            f"No fp16 variant: it is {distance:.2g} from FP32, and {allowed:g} is allowed."
        )
    else:
        progress.say(
            f"fp16's logits differ from FP32's by {distance:.1e}, and {allowed:g} is allowed."
        )
        return
    writer.remove("fp16")


def _halved(plain: onnx.ModelProto) -> onnx.ModelProto:
    """The last layer stays FP32, as fp16's steps between large logits would make false ties."""
    graph, nodes = plain.graph, []
    single = {t.name for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    single.add(graph.input[0].name)
    others = {tensor.name for tensor in graph.initializer} - single
    casts = set()
    for node in graph.node:
        last = node.output[0] == graph.output[0].name
        if node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.FLOAT and not last:
            next(a for a in node.attribute if a.name == "to").i = TensorProto.FLOAT16
        for place, name in enumerate(node.input):
            if name and name not in others and (name in single) != last:
                node.input[place] = cast = f"{name}.{'fp32' if last else 'fp16'}"
                if cast not in casts:
                    kind = TensorProto.FLOAT if last else TensorProto.FLOAT16
                    nodes.append(helper.make_node("Cast", [name], [cast], to=kind))
                    casts.add(cast)
        nodes.append(node)
    return rebuilt(plain, nodes, graph.initializer)
