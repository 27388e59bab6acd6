"""Rewrites that must not change a network's answers, against onnxruntime on the graph as it was."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from convserve_models.bundle.presets import PRESETS
from convserve_models.export.graph.forms import with_pixel_entry
from convserve_models.export.int8.calibration import calibrate
from convserve_models.export.int8.equalise import equalized
from convserve_models.export.int8.plan import Plan
from convserve_models.export.int8.qdq import quantized
from convserve_models.export.int8.stem import with_pixel_stem
from convserve_models.export.winograd import with_winograd


class Graph:
    def __init__(self, channels, height, width):
        self.shape, self.nodes, self.constants = (channels, height, width), [], []
        self.random = np.random.default_rng(0)

    def add(self, operator, *inputs, **attributes):
        names, output = [], f"t{len(self.nodes)}"
        for value in inputs:
            if not isinstance(value, str):
                name = f"c{len(self.constants)}"
                self.constants.append(numpy_helper.from_array(np.float32(value), name))
            names.append(value if isinstance(value, str) else name)
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def conv(self, x, channels, filters, kernel=(3, 3), bias=True, loudness=1, **attributes):
        shape = filters, channels // attributes.get("group", 1), *kernel
        gains = np.reshape(loudness, (-1, 1, 1, 1))
        weights = gains * self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        biases = [gains.ravel() * self.random.normal(0, 0.3, filters)] * bias
        attributes = {"pads": [side // 2 for side in kernel] * 2} | attributes
        return self.add("Conv", x, weights, *biases, **attributes)

    def model(self):
        x = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["n", *self.shape])
        y = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "test", [x], [y], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def images(self, count):
        return self.random.normal(0.5, 1, (count, *self.shape)).astype(np.float32)


def run(model, batch, outputs=()):
    model = type(model).FromString(model.SerializeToString())
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    first, *others = session.run(None, {session.get_inputs()[0].name: batch})
    return dict(zip(outputs, others, strict=True)) if outputs else first


def calibrated(graph):
    plan, images = Plan(graph.model()), graph.images(16)
    return plan, calibrate(plan, lambda names: (run(plan.model, x[None], names) for x in images))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(7, 21), pairs(1, 7), pairs(1, 5), pairs(0, 3), pairs(0, 3), st.sampled_from([1, 3]))
def test_the_pixel_stem_is_the_first_convolution(size, kernel, strides, before, after, channels):
    assume(all(pad < side for pad, side in zip(before + after, kernel * 2, strict=True)))
    usual = PRESETS["imagenet-squash"]
    statistics = {"mean": usual.mean[:channels], "std": usual.std[:channels]}
    recipe = replace(usual, height=size[0], width=size[1], channels=channels, **statistics)
    graph = Graph(channels, *size)
    stem = graph.conv("input", channels, 5, kernel, strides=strides, pads=before + after)
    graph.add("Neg", graph.add("Relu", stem))
    plan = Plan(graph.model())
    model = with_pixel_stem(
        plan, quantized(plan, dict.fromkeys(plan.activations, (0, 8)), {}), recipe
    )
    assert "Cast" not in {node.op_type for node in model.graph.node}

    pixels = graph.random.integers(0, 256, (3, *recipe.shape), np.uint8)
    pixels[0] = 255  # The worst case for saturation.
    expected = run(with_pixel_entry(plan.model, recipe), pixels)
    np.testing.assert_allclose(run(model, pixels), expected.clip(-8), atol=0.12)


QUIET = np.geomspace(1, 0.02, 8)


def residual(graph, x):
    inner = graph.add("Relu", graph.conv(x, 8, 8, loudness=QUIET[::-1], group=2))
    return graph.add("Relu", graph.add("Add", x, graph.conv(inner, 8, 8, loudness=QUIET)))


def gated(graph, x):
    gate = graph.add("Sigmoid", graph.conv(graph.add("GlobalAveragePool", x), 8, 8, (1, 1)))
    return graph.add("Mul", gate, x)


BLOCKS = {
    "residual": residual,
    "gated": gated,
    "depthwise": lambda g, x: g.conv(x, 8, 8, group=8, loudness=QUIET, bias=False),
    "pooled": lambda g, x: g.add("MaxPool", x, kernel_shape=[2, 2]),
    "leaky": lambda g, x: g.add("LeakyRelu", x),
    "silu": lambda g, x: g.add("Mul", x, g.add("Sigmoid", x)),
    "squared": lambda g, x: g.add("Mul", x, x),
    "shifted": lambda g, x: g.add("Add", x, 1),
    "clipped": lambda g, x: g.add("Clip", x, -0.1, 0.1),
    "broadcast": lambda g, x: g.add("Add", x, g.conv(x, 8, 1)),
    "joined": lambda g, x: g.conv(g.add("Concat", x, x, axis=1), 16, 8, loudness=QUIET),
}


def network(blocks, side=14):
    graph = Graph(3, side, side)
    x = graph.conv("input", 3, 8, loudness=QUIET)
    for block in blocks:
        x = BLOCKS[block](graph, x)
    flat = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    graph.add("Gemm", flat, graph.random.normal(0, 1, (4, 8)) / QUIET, transB=1)
    return graph


@given(st.lists(st.sampled_from(sorted(BLOCKS)), max_size=3))
def test_equalizing_keeps_the_answers(blocks):
    plan, calibration = calibrated(graph := network(blocks))
    images = graph.images(2)
    expected = run(plan.model, images)
    np.testing.assert_allclose(
        run(equalized(plan, calibration.gains), images), expected, 1e-3, 1e-3
    )


def int8_error(graph, plan, calibration, model):
    ranges = dict(zip(plan.activations, calibration.ranges["min-max"], strict=True))
    means = dict(zip(plan.layer_inputs, calibration.means, strict=True))
    images = graph.images(32)
    return np.abs(
        run(quantized(Plan(model), ranges, means), images) - run(plan.model, images)
    ).mean()


def test_equalizing_gives_quiet_channels_more_steps(monkeypatch):
    plan, calibration = calibrated(graph := network(["residual", "pooled"]))
    after = int8_error(graph, plan, calibration, equalized(plan, calibration.gains))
    monkeypatch.setattr("convserve_models.export.int8.equalise._MAX_GAIN", 1)
    assert after < 0.6 * int8_error(graph, *calibrated(graph), plan.model)


@pytest.mark.parametrize("groups", [1, 4])
def test_the_bias_takes_off_what_rounding_the_weights_adds(groups):
    graph = Graph(64, 1, 1)
    graph.conv("input", 64, 32, (1, 1), group=groups)
    plan, levels = Plan(graph.model()), graph.random.integers(0, 256, 64).astype(np.float32)
    image = levels.reshape(1, -1, 1, 1)
    errors = [
        np.abs(
            run(quantized(plan, {"input": (0, 255)}, means), image) - run(plan.model, image)
        ).max()
        for means in ({}, {"input": levels})
    ]
    assert errors[1] < 0.05 * errors[0]


@pytest.mark.parametrize(("size", "batch"), [((28, 28), 1), ((29, 34), 3), ((15, 14), 2)])
def test_winograd_gives_the_direct_answers(size, batch):
    graph = Graph(128, *size)
    first = graph.add("Relu", graph.conv("input", 128, 130))
    second = graph.conv(first, 130, 128, bias=False)
    pooled = graph.add("MaxPool", second, kernel_shape=[2, 2], strides=[2, 2])
    strided = graph.conv(first, 130, 128, (2, 2), strides=[2, 2], pads=[0] * 4)
    graph.add("Add", graph.conv(pooled, 128, 128), strided)
    model, images = graph.model(), graph.images(batch)
    faster = with_winograd(model)
    direct = sum(node.op_type == "Conv" for node in faster.graph.node)
    assert direct == (1 if min(size) >= 28 else 2)
    np.testing.assert_allclose(run(faster, images), run(model, images), atol=2e-4)


@pytest.mark.parametrize(
    "attributes", [{"strides": [2, 2]}, {"dilations": [2, 2]}, {"group": 2}, {"pads": [0] * 4}]
)
def test_winograd_leaves_other_convolutions(attributes):
    (graph := Graph(256, 28, 28)).conv("input", 256, 256, **attributes)
    assert with_winograd(graph.model()) is None
