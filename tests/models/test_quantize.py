import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from convserve_models.errors import ModelError
from convserve_models.export.graph import to_onnx
from convserve_models.progress import Progress
from convserve_models.quantize.gate import judge
from convserve_models.quantize.qdq import Quantizer
from convserve_models.quantize.ranges import candidate_ranges
from convserve_models.quantize.samples import split_samples
from convserve_models.quantize.weights import quantize_weights
from convserve_proto.datasets import DatasetError
from networks import SHADE_RECIPE
from support import encode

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
    quantizer = Quantizer(to_onnx(network.eval(), SHADE_RECIPE))
    model = quantizer.build([(0, 1.1)] * len(quantizer.activations))

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    white = torch.ones(1, 3, 16, 16)
    (logits,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, {"input": white.numpy()}
    )
    np.testing.assert_allclose(logits, network(white).detach(), atol=0.015)
    fused = (tmp_path / "fused.onnx").read_bytes()
    assert all(
        kernel in fused for kernel in (b"QLinearConv", b"QLinearGlobalAveragePool", b"QGemm")
    )


def test_ranges_clip_a_rare_outlier_and_include_zero():
    values = np.random.default_rng(0).uniform(1, 2, 2_000_000).astype(np.float32)
    values[0] = 10
    ranges = candidate_ranges(lambda: [[values]])
    assert ranges["min-max"] == [(0, 10)]
    ((low, high),) = ranges["least squared error"]
    assert low == 0
    assert 2 < high < 5


def test_calibration_memory_is_flat():
    def peak(images):
        tracemalloc.start()
        candidate_ranges(lambda: ([np.full(200_000, n, np.float32)] for n in range(images)))
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(320) < 1.2 * peak(32)


@pytest.mark.parametrize(
    ("images", "changed", "labelled", "min_agreement", "passes"),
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
def test_gate(images, changed, labelled, min_agreement, passes):
    fp32 = np.zeros(images, int)
    variant = (np.arange(images) < changed).astype(int)
    result, failure = judge(fp32, variant, [0 if labelled else None] * images, min_agreement)
    assert (failure is None, result.same_top1) == (passes, images - changed)


def test_labels_that_do_not_fit_the_model_cannot_wave_a_variant_through():
    with pytest.raises(ModelError, match="FP32 itself gets only 0"):
        judge(np.zeros(100, int), np.ones(100, int), [2] * 100, None)


def write_images(folder, count, copies=1):
    for n in range(count * copies):
        (folder / f"{n:03}.png").write_bytes(encode(np.full((4, 4), n % count, np.uint8)))


def test_no_image_is_on_both_sides_of_the_split_and_labels_follow_their_files(tmp_path):
    write_images(tmp_path, 130, copies=2)
    (tmp_path / "broken.png").write_bytes(b"no image")
    (tmp_path / "labels.txt").write_text("even\n1\n" * 130 + "0\n")
    samples = split_samples(tmp_path, SHADE_RECIPE, ["even", "odd"], Progress())
    assert (len(samples.calibration), len(samples.held_out)) == (30, 100)
    greys = {int(s.pixels()[0, 0, 0]): s.label for s in samples.calibration + samples.held_out}
    assert greys == {n: n % 2 for n in range(130)}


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
        split_samples(tmp_path, SHADE_RECIPE, ["even", "odd"], Progress())
