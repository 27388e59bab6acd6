"""An export that would serve wrong answers or wrong names writes nothing."""

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from convserve.cli import main
from convserve_models.bundle import read_manifest
from convserve_models.errors import ModelError
from convserve_models.export.class_order import with_trained_order
from convserve_models.export.classifier import Classifier
from shades import SHADE_RECIPE
from support import Recorded, encode

COLORS = """<ir_version: 10, opset_import: ["" : 20]>
colors (float[n,3,8,8] x) => (float[n,3] y) <float[3,3,1,1] w = {5,0,0, 0,5,0, 0,0,5}> {
    map = Conv(x, w) mean = GlobalAveragePool(map) y = Flatten(mean)
}"""
NAMES = ["red", "green", "blue"]


@pytest.fixture
def export(tmp_path, monkeypatch):
    import onnx

    monkeypatch.chdir(tmp_path)
    model, random = onnx.parser.parse_model(COLORS), np.random.default_rng(0)
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(NAMES)))})
    onnx.save(model, "colors.onnx")
    for n in range(180):
        pixels = random.integers(0, 60, (8, 8, 3), np.uint8)
        pixels[..., n % 3 if n % 10 else (n + 1) % 3] += 180  # One in ten has the wrong label.
        (folder := tmp_path / "photos" / NAMES[n % 3]).mkdir(parents=True, exist_ok=True)
        (folder / f"{n}.png").write_bytes(encode(pixels))

    def run(options):
        line = f"export colors.onnx --preprocess unit --min-speedup 0 --out out/1 {options}"
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert (tmp_path / "out").exists() == (result.exit_code == 0)
        assert not [*tmp_path.glob(".partial*")]
        return result.exit_code, result.stderr

    return run


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--calibrate photos --min-top1 0.8", 0, "of 116 labeled images correctly"),
        ("--calibrate photos --min-top1 0.99", 1, "under the --min-top1 of 99.0%"),
        ("--calibrate photos --bgr", 1, "always predicting the most common class"),
        ("--calibrate photos --bgr --min-top1 0", 0, "--bgr --mean 0,0,0"),
        ("--min-top1 0.5", 1, "needs labeled images"),
    ],
)
def test_labels_stop_a_network_that_is_wrong(export, options, code, message):
    found, said = export(options)
    assert (found, message in said) == (code, True), said


def test_a_failed_gate_leaves_nothing(export, monkeypatch):
    monkeypatch.setattr("convserve_models.export.gate.DEFAULT_AGREEMENT", 1.1)
    code, said = export("--calibrate photos")
    assert (code, "nothing was written" in said) == (1, True)


def test_names_come_from_the_files_metadata(export, tmp_path):
    assert export("")[0] == 0
    assert read_manifest(tmp_path / "out/1").labels == NAMES


class RedIsTheClass:
    def run(self, image):
        return np.eye(4)[round(float(image[0, 0].mean()) * 255)]


FOLDERS = ["grade1", "grade2", "grade10", "Reject"]


@pytest.mark.parametrize("from_timm", [False, True])
@pytest.mark.parametrize("learned", ["timm", "torchvision", "neither"])
def test_the_images_settle_the_order_of_class_folders(tmp_path, learned, from_timm):
    from timm.utils import natural_key

    order = sorted(FOLDERS, key=natural_key if learned == "timm" else None)
    for n, name in enumerate(order):
        (tmp_path / name).mkdir()
        red = 0 if learned == "neither" else n
        Image.new("RGB", (4, 4), (red, 0, 0)).save(tmp_path / name / "a.png")
    classifier = Classifier(
        RedIsTheClass(), SHADE_RECIPE, sorted(FOLDERS), None, from_timm=from_timm
    )
    if learned == "neither" and from_timm:
        with pytest.raises(ModelError, match=r"timm has grade1, grade2.*torchvision has Reject"):
            with_trained_order(classifier, tmp_path, Recorded())
    else:
        assert with_trained_order(classifier, tmp_path, progress := Recorded()).labels == order
        assert "differently" in progress.text
