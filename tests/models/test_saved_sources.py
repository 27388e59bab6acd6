"""Models that bring their own files: transformers' folders, .pt2 programs and published weights."""

import io
import json
import os
import zipfile

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image

import convserve
from convserve_models.bundle import read_manifest
from convserve_models.choices import parse_model
from convserve_models.errors import ModelError
from convserve_models.export import export_bundle
from convserve_models.export.classifier import SourceOptions
from convserve_models.export.preprocessing import PreprocessingOptions
from convserve_models.export.sources import load_classifier
from convserve_models.export.sources.timm_hub import _labels
from convserve_models.imaging import normalised, prepare
from convserve_models.progress import Progress
from networks import shade_network
from support import CAT, Recorded, encode, logits_of

# A margin of 11 pixels in the crop, which torchvision and transformers round differently.
IMAGE = Image.open(CAT).convert("RGB").resize((239, 200))
NAMES = {0: "cat", 1: "dog", 2: "indoors"}


def loaded(model, **preprocessing):
    options = SourceOptions(preprocessing=PreprocessingOptions(**preprocessing))
    return load_classifier(parse_model(str(model)), options, Progress())


def saved(folder, processor=None, kind=transformers.ResNetForImageClassification, **settings):
    torch.manual_seed(0)
    small = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    kind(transformers.ResNetConfig(id2label=NAMES, **small, **settings)).save_pretrained(folder)
    (processor or transformers.ConvNextImageProcessor(size=32)).save_pretrained(folder)
    return folder


def test_a_saved_tagger_matches_its_pipeline(tmp_path):
    folder = saved(tmp_path / "pets", problem_type="multi_label_classification")
    export_bundle(loaded(folder), tmp_path / "out", said := Recorded(), name="pets")
    assert "Head: sigmoid" in said.text
    assert "--crop-rounding down" in said.text
    expected = transformers.pipeline("image-classification", str(folder), device="cpu")(IMAGE)
    with convserve.load(tmp_path / "out") as model:
        found = {p.label: p.probability for p in model.classify(IMAGE).predictions}
    assert found == pytest.approx({each["label"]: each["score"] for each in expected}, abs=1e-3)
    assert read_manifest(tmp_path / "out").format_version == 2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": 32}),
        ("ConvNext", {"size": 384}),
        ("ViT", {"size": {"height": 40, "width": 56}, "do_normalize": False}),
        ("Bit", {"size": 36, "crop_size": 32}),
        ("Levit", {"size": 28, "crop_size": 28}),
        ("MobileViT", {"size": 36, "crop_size": 32}),  # BGR.
    ],
)
def test_each_processor_gives_its_own_pixels(tmp_path, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    classifier = loaded(saved(tmp_path, processor))
    recipe = classifier.preprocessing
    (ours,) = normalised(prepare(encode(IMAGE), recipe)[np.newaxis], recipe)
    (theirs,) = processor(IMAGE, return_tensors="pt")["pixel_values"].numpy()
    levels = np.abs(ours[:: -1 if classifier.bgr else 1] - theirs) * max(recipe.std) * 255
    assert levels.max() < 2.5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("DeiT", {"size": 36, "crop_size": 32}), ("ViT", {"size": 32, "resample": 1})],
)
def test_other_preprocessing_is_refused_by_name(tmp_path, kind, settings):
    folder = saved(tmp_path, getattr(transformers, f"{kind}ImageProcessor")(**settings))
    with pytest.raises(ModelError, match=f"can't reproduce its {kind}ImageProcessor.*resample"):
        loaded(folder)
    assert loaded(folder, preset="imagenet").labels == [*NAMES.values()]


def test_a_folder_with_a_zoo_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "lenet5")
    for model in ("./lenet5", "hf:lenet5"):
        assert loaded(model).labels == [*NAMES.values()]
    from_zoo = load_classifier(parse_model("lenet5"), SourceOptions(), progress := Recorded())
    assert from_zoo.source.architecture == "lenet5"
    assert "./lenet5" in progress.text


def test_a_backbone_or_a_regression_is_refused(tmp_path):
    with pytest.raises(ModelError, match="no weights for classifier"):
        loaded(saved(tmp_path / "backbone", kind=transformers.ResNetModel))
    with pytest.raises(ModelError, match="regression"):
        loaded(saved(tmp_path / "ages", problem_type="regression"))


def test_a_repositorys_code_is_not_run(tmp_path):
    config = json.loads((file := saved(tmp_path) / "config.json").read_text())
    own = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    file.write_text(json.dumps(config | {"model_type": "own", "auto_map": own}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match="never runs"):
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


def saved_program(file, batch=2, **options):
    example = torch.zeros(batch, 3, 16, 16)
    torch.export.save(torch.export.export(shade_network().eval(), (example,), **options), file)
    return file


@pytest.mark.parametrize(
    "options", [{"batch": 1}, {"batch": 4}, {"dynamic_shapes": ({0: torch.export.Dim("n")},)}]
)
def test_a_saved_program_takes_any_batch(tmp_path, options):
    classifier = loaded(saved_program(tmp_path / "shades.pt2", **options), preset="unit")
    export_bundle(classifier, tmp_path / "out", Progress(), name="shades")
    pixels = np.array([np.full((16, 16, 3), red, np.uint8) for red in (30, 2, 90)])
    assert logits_of(tmp_path / "out")(pixels).argmax(axis=1).tolist() == [7, 0, 22]


@pytest.mark.parametrize("member", ["sample_inputs/model.pt", "weights/weight_0"])
def test_a_programs_pickles_are_not_run(tmp_path, member):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save((Trap(),), trap := io.BytesIO())
    with (
        zipfile.ZipFile(saved_program(tmp_path / "good.pt2")) as good,
        zipfile.ZipFile(file := tmp_path / "trap.pt2", "w") as changed,
    ):
        for name in good.namelist():
            data = trap.getvalue() if name.endswith(member) else good.read(name)
            if "weight" in member:
                data = data.replace(b'"use_pickle": false', b'"use_pickle": true', 1)
            changed.writestr(name, data)
    if "weight" in member:
        with pytest.raises(ModelError, match="pickled objects"):
            loaded(file, preset="unit")
    else:
        assert len(loaded(file, preset="unit").labels) == 64
    assert not (tmp_path / "ran").exists()


def test_torchvisions_published_weights_bring_their_transform(tmp_path, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)  # So that nothing is downloaded.
    network = torchvision.models.squeezenet1_1().eval()
    torch.save(network.state_dict(), cache / weights.url.rpartition("/")[2])
    classifier = loaded("torchvision:squeezenet1_1")
    recipe, expected = classifier.preprocessing, weights.transforms()(IMAGE)
    (ours,) = normalised(prepare(encode(IMAGE), recipe)[np.newaxis], recipe)
    np.testing.assert_allclose(ours, expected, atol=0.04)
    np.testing.assert_allclose(
        classifier.scores(expected.numpy()), network(expected[None]).detach()[0], atol=1e-5
    )
    assert classifier.labels[281] == "tabby"


def test_timms_labels_may_be_a_map():
    assert _labels({"label_names": {"1": "dog", "0": "cat"}}) == ["cat", "dog"]
