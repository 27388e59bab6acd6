"""ONNX files in the styles of other exporters, against PyTorch on the same weights."""

import os

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch.nn import functional

from convserve import Client
from convserve_models.bundle import Bundle
from convserve_models.choices import parse_model
from convserve_models.errors import ModelError
from convserve_models.export import export_bundle
from convserve_models.export.classifier import SourceOptions
from convserve_models.export.int8.plan import Plan
from convserve_models.export.preprocessing import PreprocessingOptions
from convserve_models.export.sources import load_classifier
from convserve_models.progress import Progress
from support import convserve, encode, logits_of, serving

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (3, 8, 8, 3), np.uint8) // np.uint8([1, 2, 4])
SHAPES = {"filters": (6, 3, 3, 3), "dense": (6, 5), "bias": (5,)}
WEIGHTS = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
WEIGHTS["pointwise"] = WEIGHTS["dense"].T.reshape(5, 6, 1, 1)

FEATURES = "c = Conv(x, filters) r = Relu(c) p = GlobalAveragePool(r)"
LOGITS = f"{FEATURES} f = Flatten(p) y = Gemm(f, dense, bias)"

# Each is an opset, and a graph in ONNX's text form.
STYLES = {
    "caffe2": (
        7,
        f"""(float[1,3,8,8] x, float[6,3,3,3] filters, float[5] bias) => (float[1,5,1,1] prob) {{
        {FEATURES} d = Dropout(p) y = Conv(d, pointwise, bias) prob = Softmax(y) }}""",
    ),
    "keras": (
        13,
        """(float[N,8,8,3] pixels) => (float[N,5] out) {
        x = Transpose<perm=[0,3,1,2]>(pixels) c = Conv(x, filters) input = Relu(c)
        f = ReduceMean<axes=[2,3], keepdims=0>(input) m = MatMul(f, dense)
        logits = Add(m, bias) s = Softmax(logits) out = Identity(s) }""",
    ),
    "uint8": (
        17,
        f"""(uint8[N,H,W,3] image) => (int64[N,1] best, float[N,5] y) {{
        white = Constant<value=float {{255}}>() wide = Cast<to=1>(image) unit = Div(wide, white)
        x = Transpose<perm=[0,3,1,2]>(unit) {LOGITS} best = ArgMax<axis=1>(y) }}""",
    ),
    "traced": (
        11,
        f"""(float[4,3,8,8] x) => (float[4,5] logits) {{
        {FEATURES} shape = Constant<value=int64[2] {{4, -1}}>() f = Reshape(p, shape)
        y = Gemm(f, dense, bias) logits = LogSoftmax(y) }}""",
    ),
    "batch folded into other axes": (
        14,
        f"""(float[1,3,8,8] image) => (float[1,5] y) {{
        rows = Constant<value=int64[2] {{24, 8}}>() apart = Reshape(image, rows) same = Abs(apart)
        whole = Constant<value=int64[4] {{1, 3, -1, 8}}>() x = Reshape(same, whole) {LOGITS} }}""",
    ),
    "late opset": (22, f"(float[N,3,8,8] x) => (float[N,5] y) {{ {LOGITS} }}"),
}


def saved(folder, opset, graph):
    header = f'<ir_version: {3 if opset < 9 else 10}, opset_import: ["" : {opset}]> net '
    model = onnx.parser.parse_model(header + graph)
    model.graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in WEIGHTS.items() if name in graph
    )
    onnx.save(model, file := folder / "net.onnx", save_as_external_data=True, size_threshold=0)
    return file


def by_pytorch(pixels):
    filters, dense, bias = (torch.tensor(WEIGHTS[name]) for name in SHAPES)
    images = torch.tensor(pixels.copy()).permute(0, 3, 1, 2) / 255
    return functional.conv2d(images, filters).relu().mean((2, 3)) @ dense + bias


def exported(file, **options):
    options = SourceOptions(
        preprocessing=PreprocessingOptions(preset="unit", size=(8, 8), **options)
    )
    classifier = load_classifier(parse_model(str(file)), options, Progress())
    export_bundle(classifier, out := file.with_name("bundle"), Progress(), name="net")
    return Bundle.open(out)


@pytest.mark.parametrize("bgr", [False, True], ids=["rgb", "bgr"])
@pytest.mark.parametrize("style", STYLES)
def test_both_graphs_give_the_logits_for_any_batch(tmp_path, style, bgr):
    bundle = exported(saved(tmp_path, *STYLES[style]), bgr=bgr)
    expected = by_pytorch(PIXELS[..., ::-1] if bgr else PIXELS)
    recipe = bundle.manifest.preprocessing
    np.testing.assert_allclose(logits_of(bundle.folder)(PIXELS), expected, atol=1e-4)

    onnx.checker.check_model(plain := bundle.folder / "model.onnx", full_check=True)
    floats = ((PIXELS / 255 - recipe.mean) / recipe.std).transpose(0, 3, 1, 2).astype(np.float32)
    (logits,) = onnxruntime.InferenceSession(plain).run(["logits"], {"input": floats})
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert "fp16" in bundle.manifest.variants
    assert len(Plan(onnx.load(plain)).layers) == 2  # Both can be quantized.


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (
            f"""(float[N,3,8,8] x) => (float[N,5] s) {{ {LOGITS}
            e = Exp(y) t = ReduceSum<axes=[1]>(e) s = Div(e, t) }}""",
            "gives probabilities",
        ),
        ("(float[N,3,8,8] x) => (float[N,6,6,6] c) { c = Conv(x, filters) }", "classifiers"),
        (
            f"(float[N,3,8,8] x) => (float[N,5] y, float[N,6] f) {{ {LOGITS} }}",
            "one float32 output",
        ),
        (
            "(float[N,6] f) => (float[N,5] y) { y = Gemm(f, dense, bias) }",
            r"takes f \(float, N x 6\).*needs one input",
        ),
        (f"(float[N,3,9,9] x) => (float[N,5] y) {{ {LOGITS} }}", "can't take images of 8x8x3"),
        (
            f"""(float[1,3,8,8] x) => (float[1,5] y) {{ {FEATURES}
            s = Squeeze<axes=[0,2,3]>(p) f = Unsqueeze<axes=[0]>(s) y = Gemm(f, dense, bias) }}""",
            "fails at batch size 3",
        ),
        (
            f"""(float[N,3,8,8] i) => (float[N,5] y) {{ step = Constant<value=float {{0.01}}>()
            q = QuantizeLinear(i, step) x = DequantizeLinear(q, step) {LOGITS} }}""",
            "already quantized",
        ),
    ],
)
def test_files_that_cannot_be_served_correctly(tmp_path, graph, message):
    with pytest.raises(ModelError, match=message):
        exported(saved(tmp_path, 11, graph))
    assert not (tmp_path / "bundle").exists()


def test_exported_quantized_and_served_without_torch(tmp_path):
    (blocked := tmp_path / "blocked").mkdir()
    (blocked / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    for n, color in enumerate(RANDOM.integers(0, 256, (120, 1, 1, 3), np.uint8)):
        (tmp_path / f"{n}.png").write_bytes(encode(color))
    process = convserve(
        *("export", saved(tmp_path, *STYLES["keras"]), "--out", bundle := tmp_path / "bundle"),
        *("--squash", "--mean", "0", "--std", "255", "--pixel-max", "255"),
        *("--calibrate", tmp_path, "--min-speedup", "0"),
        env={"PYTHONPATH": os.pathsep.join([str(blocked), os.environ.get("PYTHONPATH", "")])},
    )
    assert process.returncode == 0, process.stderr
    assert "int8" in Bundle.open(bundle).manifest.variants

    with serving(bundle) as server, Client(server.target) as client:
        served = {p.index: p.probability for p in client.classify(PIXELS[0], "net").predictions}
    assert served == pytest.approx(
        dict(enumerate(by_pytorch(PIXELS)[0].softmax(0).tolist())), abs=1e-4
    )
