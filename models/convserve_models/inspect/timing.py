"""Time per layer, from onnxruntime's profiler."""

import json
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
import onnxruntime

from convserve_models.cost.graph import GraphCount
from convserve_models.cost.layers import Layer
from convserve_models.cost.pairing import pair
from convserve_models.cost.shapes import ShapedGraph
from convserve_models.errors import ModelError
from convserve_models.inspect.report import Timing

_WARM_UP_RUNS = 2
_MIN_RUNS, _MAX_RUNS = 5, 50
_ENOUGH_SECONDS = 1.0
_TAG = re.compile(r"<layer (\d+)>")
# onnxruntime adds these around a layer, and may name them after it.
_CONVERSIONS = {"DequantizeLinear", "QuantizeLinear", "Reshape", "Transpose"}
# It runs a lone BatchNormalization or Mul as a convolution, and names it after the previous layer.
_DISGUISED = {"_bn_nchwc": "BatchNormalization", "_mul_nchwc": "Mul"}

Event = dict[str, Any]


def time_layers(count: GraphCount, layers: Sequence[Layer]) -> Timing:
    """Times the graph, and reports each time under the name of the matching item of `layers`."""
    names = {at: layers[index].name for index, at in pair(layers, count.account.layers).items()}
    events = _profile(_tagged(count), count.graph)
    runs = [event for event in events if event["name"] == "model_run"][_WARM_UP_RUNS:]
    kernels = [event for event in events if event["name"].endswith("_kernel_time")]

    of_layers: dict[str, list[int]] = defaultdict(list)
    of_others: dict[str, list[int]] = defaultdict(list)
    overheads = []
    for run in runs:
        layer_us, other_us = Counter[str](), Counter[str]()
        for kernel in kernels:
            if 0 <= kernel["ts"] - run["ts"] <= run["dur"]:
                if (index := _layer_of(kernel, count)) in names:
                    layer_us[names[index]] += kernel["dur"]
                else:
                    other_us[_operator(kernel)] += kernel["dur"]
        for samples, spent in ((of_layers, layer_us), (of_others, other_us)):
            for name, microseconds in spent.items():
                samples[name].append(microseconds)
        overheads.append(run["dur"] - layer_us.total() - other_us.total())

    def milliseconds(samples: list[int]) -> float:
        return median(samples) / 1000 / count.graph.batch

    return Timing(
        runs=len(runs),
        total_ms=sum(map(milliseconds, [*of_layers.values(), *of_others.values(), overheads])),
        layers_ms={name: milliseconds(samples) for name, samples in of_layers.items()},
        other_ms={name: milliseconds(samples) for name, samples in of_others.items()},
        overhead_ms=milliseconds(overheads),
    )


def _operator(kernel: Event) -> str:
    real = (operator for mark, operator in _DISGUISED.items() if mark in kernel["name"])
    return next(real, str(kernel["args"]["op_name"]))


def _layer_of(kernel: Event, count: GraphCount) -> int | None:
    if not (tag := _TAG.search(kernel["name"])):
        return None
    index = int(tag[1])
    foreign = {*_CONVERSIONS, *_DISGUISED.values()} - {count.nodes[index].op_type}
    return None if _operator(kernel) in foreign else index


def _tagged(count: GraphCount) -> onnx.ModelProto:
    """Copies the graph at its new size, with node and tensor names that identify their layer.

    A fused kernel keeps its first node's name, but an NCHWc kernel is named after its output,
    which may be that of a norm or an activation fused into it. So each tensor is tagged with the
    last layer before it that can't be fused away.
    """
    model = onnx.ModelProto()
    model.CopyFrom(count.graph.model)
    graph = model.graph
    layer_making = {node.output[0]: index for index, node in enumerate(count.nodes)}
    owners: dict[str, int] = {}
    renamed: dict[str, str] = {}
    for number, node in enumerate(graph.node):
        index = layer_making.get(node.output[0])
        node.name = f"node {number}" if index is None else f"<layer {index}>"
        if index is None or count.account.layers[index].kind in ("norm", "other"):
            index = max((owners[name] for name in node.input if name in owners), default=None)
        if index is not None and node.output[0] in count.graph.from_image:
            owners[node.output[0]] = index
            renamed[node.output[0]] = f"<layer {index}> tensor {number}"
        for tensors in (node.input, node.output):
            tensors[:] = [renamed.get(name, name) for name in tensors]

    graph.ClearField("value_info")
    for value in graph.input:
        if value.name == count.graph.input.name:
            value.CopyFrom(count.graph.input)
    for value in graph.output:
        value.CopyFrom(onnx.ValueInfoProto(name=renamed.get(value.name, value.name)))
    return model


def _profile(model: onnx.ModelProto, graph: ShapedGraph) -> list[Event]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures are raised, and need not be printed as well.
    options.intra_op_num_threads = 1
    options.enable_profiling = True
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(graph.path.parent.absolute())
    )
    name = graph.input.name
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        try:
            noise = np.random.default_rng(0).random(graph.shape(name), np.float32)
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            feed = {name: noise.astype(graph.element_type(name))}
            deadline = time.monotonic() + _ENOUGH_SECONDS
            for run in range(-_WARM_UP_RUNS, _MAX_RUNS):
                if run >= _MIN_RUNS and time.monotonic() > deadline:
                    break
                session.run(None, feed)
        except Exception as error:  # Its errors share no base class.
            raise ModelError(
                f"onnxruntime can't run {graph.path}: {str(error).strip().rstrip('.')}. Leave out "
                "--time to count it without running it."
            ) from error
        events: list[Event] = json.loads(Path(session.end_profiling()).read_bytes())
    return events
