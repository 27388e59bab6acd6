"""A draft network, from export to every interface."""

import csv
import shutil

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image

import convserve
from convserve_models.bundle import Bundle, read_manifest
from convserve_models.bundle.presets import PRESETS
from convserve_models.errors import ModelError
from convserve_models.imaging import decode, decoded_once, picture
from shades import SHADES, export_shades
from support import CAT, Recorded, encode, eventually, serving, shade, top1
from support import convserve as command

# The shade network's logits tie at every fourth level of red, and are furthest apart between.
SURE, UNSURE = shade(40), encode(Image.new("RGB", (24, 20), (160, 0, 0)))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for n, red in enumerate(random.uniform(8, 240, 400)):
        pixels = (red + random.uniform(0, 8, (16, 16, 3))).astype(np.uint8)
        (folder / f"{n:03}.png").write_bytes(encode(pixels))
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It sees photos smaller and a little redder, so it is wrong just below each boundary."""
    return export_shades(tmp_path_factory.mktemp("small") / "small", gain=1.005, size=8)


def export(out, photos, draft, **options):
    options = {"min_speedup": 0, "progress": (progress := Recorded())} | options
    export_shades(out, calibrate=photos, draft=str(draft), **options)
    return read_manifest(out), progress.text


@pytest.fixture(scope="module")
def bundle(photos, small, tmp_path_factory):
    manifest, _ = export(out := tmp_path_factory.mktemp("both") / "both", photos, small)
    assert "int8" not in manifest.variants  # So the real network's answers are exact.
    return out


@pytest.fixture(scope="module")
def drafting(bundle):
    with serving(bundle, "--precision", "fastest", audit_share=1) as running:
        yield running


def test_each_answer_is_one_networks_own_whatever_the_batch(bundle, small, photos):
    files = [*sorted(photos.iterdir())[:200], b"bad", CAT]
    with (
        convserve.load(bundle, precision="fastest") as both,
        convserve.load(bundle) as real,
        convserve.load(small) as draft,
    ):
        assert [each.list_models()[0].draft for each in (both, real)] == [True, False]
        results = list(both.classify_many(files, return_exceptions=True))
        assert isinstance(results.pop(200), convserve.InvalidImageError)
        del files[200]
        for file, result in zip(files, results, strict=True):
            (expected,) = (draft if result.draft else real).classify(file, top_k=1).predictions
            assert result.predictions[0].index == expected.index
            assert result.predictions[0].probability == pytest.approx(expected.probability, 1e-2)
            assert both.classify(file).draft == result.draft
        exact = np.array(top1(real.classify_many(files)))
        assert (exact == top1(draft.classify_many(files))).mean() < 0.9
        assert (exact == top1(results)).mean() >= 0.95
        assert 0.3 < np.mean([result.draft for result in results]) < 0.9


def test_the_gate_sees_none_of_the_images_that_chose_the_threshold(bundle):
    draft = read_manifest(bundle).draft
    assert draft.gate.images == 200
    assert draft.gate.same_top1 >= 190


def test_every_interface_says_who_answered(drafting, tmp_path):
    with convserve.Client(drafting.target) as client:
        assert client.list_models()[0].draft
        assert [r.draft for r in client.classify_many([SURE, UNSURE])] == [True, False]
    replies = [drafting.http("/v1/models/shades/classify", data)[1] for data in (SURE, UNSURE)]
    assert [reply["draft"] for reply in replies] == [True, False]

    images = triton.InferInput("image", [2, 1], "BYTES")
    images.set_data_from_numpy(np.array([[UNSURE], [SURE]], object))
    with triton.InferenceServerClient(drafting.target) as client:
        response = client.infer("shades", [images]).get_response()
    assert response.parameters["draft"].string_param == "false,true"

    (tmp_path / "a.png").write_bytes(SURE)
    (tmp_path / "b.png").write_bytes(UNSURE)
    command("classify", tmp_path, "--target", drafting.target, "--csv", table := tmp_path / "t.csv")
    assert [row["draft"] for row in csv.DictReader(table.read_text().splitlines())] == ["1", "0"]


def test_a_tensor_gets_the_real_network(drafting):
    pixels = np.zeros((1, 3, 16, 16), np.float32)
    pixels[:, 0] = 162 / 255
    (tensor := triton.InferInput("input", pixels.shape, "FP32")).set_data_from_numpy(pixels)
    with triton.InferenceServerClient(drafting.target) as client:
        logits = client.infer("shades", [tensor]).as_numpy("logits")
    assert logits.max() == pytest.approx(40.5**2)


def test_the_audit_notices_a_draft_that_is_sure_and_wrong(bundle, tmp_path):
    """Without a threshold, the draft answers photos on which the gate would not have let it."""
    manifest = shutil.copytree(bundle, tmp_path / "b") / "manifest.json"
    threshold = read_manifest(bundle).draft.threshold
    manifest.write_text(manifest.read_text().replace(f'old": {threshold}', 'old": 0.05'))
    wrong = encode(Image.new("RGB", (9, 9), (251, 0, 0)))
    with (
        serving(manifest.parent, "--precision", "fastest", audit_share=1) as server,
        convserve.Client(server.target) as client,
    ):
        assert top1(map(client.classify, [SURE, SURE, wrong, shade(0)])) == [40, 40, 63, 0]
        assert not client.classify(encode(Image.new("RGB", (9, 9), (4, 0, 0)))).draft
        eventually(lambda: server.metric("convserve_draft_audits_total") == 4)
        assert server.metric("convserve_draft_audits_total", outcome="different") == 1
        assert server.metric("convserve_draft_images_total", outcome="answered") == 4
        assert server.metric("convserve_draft_images_total", outcome="passed_on") == 1


def test_fastest_without_a_draft_says_so(shades_bundle):
    process = command("classify", CAT, "--local", shades_bundle, "--precision", "fastest")
    assert process.returncode == 0
    assert "no draft network" in process.stderr


def test_a_draft_that_fails_or_does_not_pay_is_left_out_with_the_reason(photos, small, tmp_path):
    poor = export_shades(tmp_path / "poor", gain=0.5)
    for n, (draft, options, reason) in enumerate(
        [
            (poor, {"min_agreement": 1}, "too often confident of an answer that differs"),
            (small, {"min_speedup": 1000}, "has to reach 1000x"),
        ]
    ):
        manifest, said = export(tmp_path / str(n), photos, draft, **options)
        assert manifest.draft is None
        assert reason in said
        assert not [*(tmp_path / str(n)).glob("*draft*")]


def test_other_classes_are_refused(photos, small, tmp_path):
    fewer = export_shades(tmp_path / "fewer", order=range(10))
    reordered = export_shades(tmp_path / "reordered", order=range(SHADES)[::-1])
    for draft, images, message in (
        (fewer, photos, "10 classes, and the model has 64"),
        (reordered, photos, "class 0 is 'shade 63'"),
        ("resnet51", photos, "not a bundle or a zoo model"),
        (small, None, "needs --calibrate"),
    ):
        with pytest.raises(ModelError, match=message):
            export(tmp_path / "out", images, draft)
        assert not (tmp_path / "out").exists()


def test_a_damaged_draft_is_noticed(bundle, tmp_path):
    (shutil.copytree(bundle, tmp_path / "b") / "draft.weights").write_bytes(b"half")
    with pytest.raises(ModelError, match=r"draft\.weights does not match"):
        Bundle.open(tmp_path / "b")


@pytest.mark.parametrize("size", [(300, 200), (224, 224), (2100, 1990)])
def test_two_views_take_one_decoding_and_the_real_one_is_unchanged(size, monkeypatch):
    data, real = encode(Image.open(CAT).convert("RGB").resize(size), "JPEG"), PRESETS["imagenet"]
    expected, calls, decode_jpeg = decode(data, real), [], picture.simplejpeg.decode_jpeg
    monkeypatch.setattr(
        picture.simplejpeg, "decode_jpeg", lambda *a, **k: calls.append(a) or decode_jpeg(*a, **k)
    )
    with decoded_once(data, real) as view:
        squashed = view(PRESETS["unit"])
        assert np.array_equal(view(real), expected)
    assert len(calls) == 1
    assert np.abs(squashed.astype(int) - decode(data, PRESETS["unit"])).mean() < 2
