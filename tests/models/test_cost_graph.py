"""Counting and timing ONNX files that convserve did not write."""

import tempfile

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from convserve_models.errors import ModelError
from convserve_models.inspect import inspect_model
from support import ROOT

FORMAT_1 = ROOT / "tests/bundles/format-1"

HEAD = """
    flat = Flatten(c)
    product = MatMul(flat, d)
    y = Add(product, e)
"""
PLAIN = "c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w, b)" + HEAD
WEIGHTS = {"w": (4, 3, 3, 3), "b": (4,), "d": (80, 5), "e": (5,)}
PLAIN_LAYERS = [
    ("conv", (4, 5, 4), 112, 4 * 5 * 4 * 27),
    ("flatten", (80,), 0, 0),
    ("dense", (5,), 405, 400),
]


def save(folder, body=PLAIN, shape="N,3,8,10", opset=17, weights=WEIGHTS, **options):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> g (float[{shape}] x) => (y) {{ {body} }}'
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(np.ones(dims, np.float32), name) for name, dims in weights.items()
    )
    onnx.save(model, path := folder / "model.onnx", **options)
    return str(path)


def rows(report):
    return [(x.kind, x.output_shape, x.parameters, x.multiply_adds) for x in report.layers]


COMPUTED_RESHAPE = """
    shape = Shape(c)
    zero = Constant<value = int64 {0}>()
    batch = Gather(shape, zero)
    first = Unsqueeze<axes=[0]>(batch)
    rest = Constant<value = int64[1] {-1}>()
    target = Concat<axis=0>(first, rest)
    flat = Reshape(c, target)
"""
QUANTIZED_RESHAPE = """
    stored = Constant<value = int8[2] {0, 40}>()
    scale = Constant<value = float {2}>()
    sides = DequantizeLinear(stored, scale)
    target = Cast<to=7>(sides)
    flat = Reshape(c, target)
"""
FORMS = {
    "free batch": {},
    "fixed batch": {"shape": "6,3,8,10"},
    "channels last": {
        "shape": "N,8,10,3",
        "body": "t = Transpose<perm=[0,3,1,2]>(x)\n" + PLAIN.replace("(x,", "(t,"),
    },
    "external data": {"save_as_external_data": True, "size_threshold": 0, "location": "data"},
    "old opset": {"opset": 7, "body": PLAIN.replace("flat = Flatten(c)", COMPUTED_RESHAPE)},
    "quantized shape": {"body": PLAIN.replace("flat = Flatten(c)", QUANTIZED_RESHAPE)},
    "constant node": {
        "body": "e = Constant<value = float[5] {1, 2, 3, 4, 5}>()\n" + PLAIN,
        "weights": {name: WEIGHTS[name] for name in "wbd"},
    },
    "gemm": {
        "body": PLAIN.partition("product")[0] + "y = Gemm<transB=1>(flat, d, e)",
        "weights": WEIGHTS | {"d": (5, 80)},
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_one_network_in_many_forms(form, tmp_path):
    report = inspect_model(save(tmp_path, **FORMS[form]), timed=True)
    assert (report.input_shape, rows(report)) == ((8, 10, 3), PLAIN_LAYERS)
    (timing,) = report.timings.values()
    assert {report.layers[0].name, report.layers[2].name} <= timing.layers_ms.keys()


def test_scales_and_zero_points_are_not_parameters():
    fp32, int8, fp16 = (
        inspect_model(str(FORMAT_1 / f"model{v}.onnx")) for v in ("", ".int8", ".fp16")
    )
    stored = onnx.load(FORMAT_1 / "model.onnx").graph.initializer
    floats = [tensor for tensor in stored if tensor.data_type == onnx.TensorProto.FLOAT]
    assert fp32.parameters == sum(np.prod(tensor.dims) for tensor in floats)
    assert rows(fp16) == rows(fp32)
    assert int8.multiply_adds == fp32.multiply_adds
    assert int8.parameters == fp32.parameters + 4  # The quantizer gave the four filters a bias.
    assert list(inspect_model(str(FORMAT_1 / "model.int8.onnx"), timed=True).timings) == ["int8"]


@given(
    size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    f=st.integers(1, 5),
    s=st.integers(1, 3),
    dilation=st.integers(1, 2),
    pads=st.lists(st.integers(0, 2), min_size=4, max_size=4),
)
def test_shapes_and_refusals_are_onnxruntime_s(tmp_path_factory, size, f, s, dilation, pads):
    body = f"y = Conv<strides={[s, s]}, pads={pads}, dilations={[dilation] * 2}>(x, w)"
    path = save(tmp_path_factory.getbasetemp(), body, "N,3,H,W", weights={"w": (2, 3, f, f)})
    if min(size[0] + pads[0] + pads[2], size[1] + pads[1] + pads[3]) <= (f - 1) * dilation:
        with pytest.raises(ModelError, match="smaller than its filter"):
            inspect_model(path, size)
        return
    (real,) = onnxruntime.InferenceSession(path).run(None, {"x": np.ones((1, 3, *size), "f")})
    (layer,) = inspect_model(path, size).layers
    assert layer.output_shape == real[0].transpose(1, 2, 0).shape
    assert (layer.multiply_adds, layer.window.padding) == (real.size * f * f * 3, tuple(pads))


def test_automatic_padding_is_spelled_out(tmp_path):
    path = save(tmp_path, 'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w)', "1,3,8,9")
    assert inspect_model(path).layers[0].window.padding == (0, 1, 1, 1)


def test_a_norm_s_statistics_are_not_parameters_and_its_layer_keeps_its_time(tmp_path):
    body = """
        c = Conv(x, w)
        n = BatchNormalization(c, scale, shift, mean, variance)
        r = Relu(n)
        y = GlobalAveragePool(r)
    """
    weights = {"w": (16, 3, 3, 3)} | dict.fromkeys(["scale", "shift", "mean", "variance"], (16,))
    report = inspect_model(save(tmp_path, body, weights=weights), timed=True)
    assert [layer.parameters for layer in report.layers] == [432, 32, 0]
    assert report.timings["fp32"].layers_ms.keys() == {"c", "y"}


def test_work_that_is_not_counted_is_named(tmp_path):
    path = save(tmp_path, 'y = Einsum<equation="nchw,fcij->nf">(x, w)')
    assert "The multiply-adds of Einsum are not counted." in inspect_model(path).notes


def test_counting_needs_no_data_file_and_timing_leaves_no_files(tmp_path, monkeypatch):
    path = save(tmp_path, **FORMS["external data"])
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(scratch)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    inspect_model(path, timed=True)
    (tmp_path / "data").unlink()
    assert rows(inspect_model(path)) == PLAIN_LAYERS
    with pytest.raises(ModelError, match=r"onnxruntime can't run.*--time"):
        inspect_model(path, timed=True)
    assert not list(scratch.iterdir())


FIXED_RESHAPE = PLAIN.replace(
    "flat = Flatten(c)", "to = Constant<value = int64[2] {-1, 80}>()\n flat = Reshape(c, to)"
)


@pytest.mark.parametrize(
    ("options", "size", "message"),
    [
        ({}, (16, 10), "16x10: product takes 80 values, but would get 160"),
        ({"body": FIXED_RESHAPE}, (10, 10), "flat takes 80 values, but would get 100"),
        ({"body": FIXED_RESHAPE}, (16, 10), "dense head would get 2 times as many values"),
        ({"shape": "N,3,H,W"}, None, "has no fixed input size.*--size"),
        ({"shape": "N,80", "body": "y = MatMul(x, d)"}, (8, 8), "no height and width"),
        ({"shape": "N,3,9,10"}, None, "not a valid network"),
        ({"shape": "N,3,8,10] z, float[N,3,8,10"}, None, "has 2 inputs"),
        ({"opset": 6}, None, "older than ONNX opset 7"),
        ({"body": "y = my.Magic(x)"}, None, r"\(Magic\): it is not a standard ONNX operator"),
        ({"body": "y = NonZero(x)"}, None, "only known when it runs"),
        ({"body": "y = Relu(nothing)"}, None, "no earlier node produces its input nothing"),
    ],
)
def test_refusals(tmp_path, options, size, message):
    with pytest.raises(ModelError, match=message):
        inspect_model(save(tmp_path, **options), size)


@given(st.data())
def test_a_damaged_file_is_counted_or_refused(tmp_path_factory, data):
    content = bytearray((FORMAT_1 / "model.int8.onnx").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (path := tmp_path_factory.getbasetemp() / "damaged.onnx").write_bytes(content)
    try:
        outcome = inspect_model(str(path)).model
    except ModelError as error:
        outcome = str(error)
    assert path.name in outcome


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 a checkpoint", b"\xff" * 99])
def test_a_file_that_is_not_onnx(tmp_path, content):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match="not an ONNX model"):
        inspect_model(str(path))
