"""Channel equalization: scales up channels with small values, and undoes that in the next layers.

A tensor's channels share 255 quantization steps, so one with small values gets few of them.
Rescaling costs nothing at run time. The idea is from Nagel and others (2019), and the square root
is from SmoothQuant (2022).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper

from convserve_models.export.graph.rewriting import attribute, inputs_of, rebuilt
from convserve_models.export.int8.plan import Plan
from convserve_models.export.int8.survey import Channels
from convserve_models.inference.session import Floats

# A channel's gain is 2 ** (step / _STEPS_PER_DOUBLING), which keeps a stored recipe small.
Gains = list[list[int]]
_STEPS_PER_DOUBLING = 4
_MAX_GAIN = 4

# Scaling a channel of their input scales that channel of their output.
_PASSING = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity"}
_FLATTENING = {"Reshape", "Flatten"}
_GATES = {"Sigmoid", "HardSigmoid"}


@dataclass(eq=False)
class Stream:
    """Tensors whose channels can only be scaled together, such as a stage's residual sums."""

    tensors: list[str]
    fixed: bool = False
    flattened: list[str] = field(default_factory=list)


def find_streams(plan: Plan) -> list[Stream]:
    """Returns the streams that only layers with weights write and read, in graph order."""
    graph = plan.model.graph
    layers = {node.output[0] for node in plan.layers}
    streams = {value.name: Stream([value.name], fixed=True) for value in graph.input}
    streams |= {name: Stream([name], fixed=True) for name in plan.constants}
    gates = {node.output[0] for node in graph.node if node.op_type in _GATES}
    for node in graph.node:
        output = node.output[0]
        carried = _carried(node, plan, gates)
        streams |= {name: Stream([name], fixed=True) for name in node.output}
        streams[output].fixed = not carried and output not in layers
        for name in carried:
            if (other := streams[name]) is not (own := streams[output]):
                other.tensors += own.tensors
                other.flattened += own.flattened
                other.fixed |= own.fixed
                streams |= dict.fromkeys(own.tensors, other)
        if node.op_type in _FLATTENING:
            streams[output].flattened += [*carried, output]
        if output not in layers and node.op_type != "Shape":
            for name in inputs_of(node).intersection(streams).difference(carried):
                streams[name].fixed = True
    streams[graph.output[0].name].fixed = True
    in_order = dict.fromkeys(streams[node.output[0]] for node in plan.layers)
    return [stream for stream in in_order if not stream.fixed]


def _carried(node: onnx.NodeProto, plan: Plan, gates: set[str]) -> list[str]:
    """The inputs whose gains reach the output unchanged."""
    # A ReLU6 clips a scaled-up channel sooner, but still above the peak that was seen.
    if node.op_type in _PASSING | _FLATTENING or plan.clips_at_zero(node):
        return [node.input[0]]
    if node.op_type == "Add":
        return list(node.input)
    if node.op_type == "Mul" and len(signals := [n for n in node.input if n not in gates]) == 1:
        return signals
    return []


def choose_gains(streams: Sequence[Stream], plan: Plan, seen: Mapping[str, Channels]) -> Gains:
    """A stream that is left as it is gets an empty list."""
    gains = Gains()
    for stream in streams:
        rounded = [seen[name] for name in stream.tensors if name in plan.activations]
        line_up = len({len(seen[name].means) for name in stream.tensors}) == 1 and all(
            seen[name].positions == 1 for name in stream.flattened
        )
        if not line_up or all(channels.is_coarse for channels in rounded):
            gains.append([])
            continue
        peaks = [np.maximum(channels.highs, -channels.lows) for channels in rounded]
        relative_peaks = np.max([peak / (peak.max() or 1) for peak in peaks], axis=0)
        wanted = np.maximum(relative_peaks, _MAX_GAIN**-2) ** -0.5
        gains.append((np.log2(wanted) * _STEPS_PER_DOUBLING).round().astype(int).tolist())
    return gains


def tensor_gains(streams: Sequence[Stream], gains: Gains) -> dict[str, Floats]:
    """Maps the name of each scaled tensor to its channels' factors."""
    return {
        name: np.exp2(np.array(steps, np.float32) / _STEPS_PER_DOUBLING)
        for stream, steps in zip(streams, gains, strict=True)
        for name in (stream.tensors if steps else ())
    }


def equalized(plan: Plan, gains: Gains) -> onnx.ModelProto:
    """Applies the gains. The new model gives the same logits, and its tensors keep their names."""
    factors = tensor_gains(find_streams(plan), gains)
    unchanged = np.ones(1, np.float32)
    model = rebuilt(plan.model, plan.model.graph.node, [])
    layers = {node.output[0] for node in plan.layers}
    constants = dict(plan.constants)
    for node in model.graph.node:
        if node.output[0] not in layers or factors.keys().isdisjoint([*node.input, *node.output]):
            continue
        before, after = (factors.get(name, unchanged) for name in (node.input[0], node.output[0]))
        weights, *bias = (numpy_helper.to_array(plan.constants[name]) for name in node.input[1:])
        groups = attribute(node, "group", 1) if len(before) > 1 else 1
        scaled = weights.reshape(len(weights), -1) * after[:, np.newaxis]
        scaled = scaled.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        scaled /= before.reshape(groups, 1, -1, 1)
        # The scaled tensors get new names, since layers may share their weights.
        for place, value in enumerate([scaled.reshape(weights.shape), *(b * after for b in bias)]):
            node.input[place + 1] = name = f"{node.output[0]}.equalised.{place}"
            constants[name] = numpy_helper.from_array(value, name)
    used = set().union(*map(inputs_of, model.graph.node))
    model.graph.initializer.extend(tensor for name, tensor in constants.items() if name in used)
    return model
