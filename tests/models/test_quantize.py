"""int8 quantization, and the accuracy gate."""

import tracemalloc
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn
from torchvision.ops import SqueezeExcitation

from convserve_models.bundle import Bundle
from convserve_models.bundle.verdict import describe
from convserve_models.errors import ModelError
from convserve_models.export.gate import run_gate
from convserve_models.export.graph.plain import make_plain
from convserve_models.export.int8.calibration import calibrate
from convserve_models.export.int8.plan import Plan
from convserve_models.export.int8.qdq import quantized
from convserve_models.export.int8.ranges import least_error_ranges
from convserve_models.export.int8.sensitivity import promising_choices
from convserve_models.export.int8.weights import quantize_weights
from convserve_models.export.samples import split_samples
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.inference.heads import SOFTMAX
from convserve_models.progress import Progress
from convserve_proto.files.errors import DatasetError
from networks import export_network
from shades import SHADE_RECIPE
from support import Recorded, encode


def said(classes):
    return {"logits": np.eye(3, dtype=np.float32)[classes]}


shapes = st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(1, 3), st.integers(1, 3))


@given(arrays(np.float32, shapes, elements=st.floats(-4, 4, width=32)))
def test_weights_stay_close_keep_their_sums_and_cannot_saturate(weights):
    integers, scales = quantize_weights(weights, np.full(len(weights), 1e-12))
    errors = integers - weights / scales.astype(float).reshape(-1, 1, 1, 1)
    assert np.abs(errors).max() <= 1
    assert np.abs(errors.sum(axis=(2, 3))).max() <= 1 + 1e-9
    assert np.abs(errors.sum(axis=(1, 2, 3))).max() <= 0.5 + 1e-9
    row = integers.transpose(0, 2, 3, 1).reshape(len(weights), -1).astype(int)
    assert np.abs(row[:, :-1:2] + row[:, 1::2]).max(initial=0) * 255 < 2**15


def test_integer_kernels_are_used_and_give_exact_sums_on_this_cpu(tmp_path):
    """White pixels and positive weights are the worst case for saturation."""
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.Conv2d(16, 16, 3), torch.nn.Linear(16, 8)]
    for layer in layers:
        layer.weight.data.uniform_(0.5, 1).div_(layer.weight[0].numel() * 0.75)
        layer.bias.data.zero_()
    layers[0].weight.data[0], layers[0].bias.data[0] = 1e-20, 1  # A dead filter with a live bias.
    relu, pool = torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)
    network = torch.nn.Sequential(
        layers[0], relu, layers[1], relu, pool, torch.nn.Flatten(), layers[2]
    )
    session, kernels = fused(plain(network, 8), (0, 1.1), tmp_path)
    white = torch.ones(1, 3, 16, 16)
    (logits,) = session.run(None, {"input": white.numpy()})
    np.testing.assert_allclose(logits, network(white).detach(), atol=0.015)
    assert {"QLinearConv", "QLinearGlobalAveragePool", "QGemm"} <= kernels.keys()


def plain(network, classes):
    make_plain(model := TorchNetwork(network).to_onnx(SHADE_RECIPE), classes, bgr=False)
    return model


def fused(model, span, folder, float_layers=()):
    """A session, and the kernels that onnxruntime runs in it."""
    plan, options = Plan(model, float_layers), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    graph = quantized(plan, dict.fromkeys(plan.activations, span), {}).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options)
    return session, Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


@pytest.fixture(scope="module")
def mobile_model():
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU6(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU6()),
        *(nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1), nn.SiLU()),
        SqueezeExcitation(16, 4, nn.SiLU),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8)),
    )
    return plain(network, 8)


def test_relu6_depthwise_silu_and_squeeze_excite_leave_no_float_step(mobile_model, tmp_path):
    _, kernels = fused(mobile_model, (0, 6), tmp_path)
    others = {name: n for name, n in kernels.items() if not name.startswith(("QLinear", "QGemm"))}
    assert others.keys() <= {"QuantizeLinear", "Transpose", "Reshape"}
    assert others["QuantizeLinear"] == 1


@pytest.mark.parametrize("layer", range(7))
def test_a_layer_that_is_left_float_runs_in_float(mobile_model, tmp_path, layer):
    """Left to itself, onnxruntime quantizes a float layer that lies between two integer ones."""
    _, kernels = fused(mobile_model, (0, 6), tmp_path, [layer])
    assert kernels["QLinearConv"] + kernels["QGemm"] == 6


def test_export_finds_the_layers_that_int8_ruins(tmp_path):
    """Between layers 3 and 4, one unused channel with huge values swamps the others' range."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(8 if n else 3, 8, 1, bias=False) for n in range(7)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    layers[3].weight.data[0] *= 1000
    layers[4].weight.data[:, 0] = 0
    nn.init.normal_((head := nn.Linear(8, 4, bias=False)).weight, std=5)
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    for n, color in enumerate(np.random.default_rng(0).integers(0, 256, (164, 1, 1, 3), np.uint8)):
        (tmp_path / f"{n}.png").write_bytes(encode(color))

    recipe = export_network(network, tmp_path / "out", classes=4, calibrate=tmp_path)
    assert recipe.float_layers == [3, 4]
    assert Bundle.open(tmp_path / "out").manifest.variants["int8"].gate.same_top1 >= 95


@pytest.mark.parametrize("layers", [1, 100, 1000])
def test_the_search_is_bounded_whatever_the_depth(layers):
    reference, runs = {"logits": np.zeros((64, 2), np.float32)}, []

    def hopeless(choice, images):
        runs.append(images)
        return {"logits": reference["logits"][:images] + np.array([9, 0])}

    assert list(promising_choices(hopeless, SOFTMAX, reference, ["a", "b"], layers, Progress()))
    assert len(runs) <= 110
    assert sum(runs) <= 1664


def test_ranges_clip_a_rare_outlier_and_include_zero():
    values = np.random.default_rng(0).uniform(1, 2, 2_000_000).astype(np.float32)
    values[0] = 10
    low, high = least_error_ranges([{"x": values}], {"x": (0, 10)})["x"]
    assert low == 0
    assert 2 < high < 5


def test_calibration_memory_is_flat(mobile_model):
    def peak(images):
        def observe(names):
            return (
                {name: np.full((1, 16, 30, 30), n, "f") for name in names} for n in range(images)
            )

        tracemalloc.start()
        calibrate(Plan(mobile_model), observe)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(320) < 1.2 * peak(32)


@pytest.mark.parametrize(
    ("images", "changed", "labeled", "min_agreement", "passes"),
    [
        (100, 5, False, None, True),
        (100, 6, False, None, False),
        (100, 6, False, 0.9, True),
        (100, 2, True, None, True),  # 98% may be noise in 100 images,
        (1000, 20, True, None, False),  # but not in 1,000.
        (1000, 10, True, None, True),
        (100, 8, True, None, False),
        (100, 2, True, 0.99, False),
    ],
)
def test_gate(images, changed, labeled, min_agreement, passes):
    fp32 = np.zeros(images, int)
    variant = (np.arange(images) < changed).astype(int)
    result, failure = run_gate(
        SOFTMAX, said(fp32), said(variant), fp32 if labeled else None, min_agreement
    )
    assert (failure is None, result.same_top1) == (passes, images - changed)


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2), max_size=40), st.floats(0.5, 1) | st.none())
def test_labels_only_make_the_gate_stricter(others, min_agreement):
    fp32, variant = (said([0] * 60 + [pair[side] for pair in others]) for side in (0, 1))
    labels = np.zeros(60 + len(others), int)
    if run_gate(SOFTMAX, fp32, variant, None, min_agreement)[1]:
        assert run_gate(SOFTMAX, fp32, variant, labels, min_agreement)[1]


def test_a_loss_that_could_be_noise_fails_on_agreement_and_is_told_with_its_interval():
    fp32, variant = [0] * 60 + [1] * 40, [1] * 15 + [0] * 52 + [1] * 33
    result, failure = run_gate(SOFTMAX, said(fp32), said(variant), np.zeros(100, int), None)
    assert "less than the required 95.0%" in failure
    assert describe(result) == (
        "the same top-1 as FP32 on 78.0% of 100 held-out images (95% interval: 68.9% to 85.0%); "
        "52 correct, against 60 for FP32 (-8.0 points; 95% interval: -16.9 to +1.2)"
    )


def write_images(folder, count, copies=1):
    for n in range(count * copies):
        (folder / f"{n:03}.png").write_bytes(encode(np.full((4, 4), n % count, np.uint8)))


def test_no_image_is_on_both_sides_of_the_split_and_labels_follow_their_files(tmp_path):
    write_images(tmp_path, 130, copies=2)
    (tmp_path / "broken.png").write_bytes(b"no image")
    (tmp_path / "labels.txt").write_text("even\n1\n" * 130 + "0\n")
    samples = split_samples(tmp_path, SHADE_RECIPE, ["even", "odd"], SOFTMAX, Progress())
    assert (len(samples.calibration), len(samples.held_out)) == (30, 100)
    grays = {int(s.pixels()[0, 0, 0]): s.label for s in samples.calibration + samples.held_out}
    assert grays == {n: n % 2 for n in range(130)}


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "115 different.*at least 116"), ("0\n", "1 labels for 115"), ("7\n" * 115, "'7'")],
    ids=["few", "count", "unknown"],
)
def test_unusable_folders(tmp_path, labels, message):
    write_images(tmp_path, 115)
    if labels:
        (tmp_path / "labels.txt").write_text(labels)
    with pytest.raises((DatasetError, ModelError), match=message):
        split_samples(tmp_path, SHADE_RECIPE, ["even", "odd"], SOFTMAX, Progress())


@pytest.mark.parametrize(("classes", "labeled"), [(["odd", "even"], True), (["a", "even"], False)])
def test_subfolders_label_their_images_if_they_are_classes(tmp_path, classes, labeled):
    for n in range(130):
        (folder := tmp_path / ("odd" if n % 2 else "even") / "more").mkdir(0o777, True, True)
        (folder / f"{n}.png").write_bytes(encode(np.full((4, 4), n, np.uint8)))
    samples = split_samples(tmp_path, SHADE_RECIPE, classes, SOFTMAX, progress := Recorded())
    truth = np.array([1 - sample.pixels()[0, 0, 0] % 2 for sample in samples.held_out])
    assert np.array_equal(samples.labels, truth if labeled else None)
    assert ("checked only for agreement" in progress.text) != labeled
