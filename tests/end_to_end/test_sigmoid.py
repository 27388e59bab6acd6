"""Taggers and single-logit models, against PyTorch and scikit-learn."""

import csv
import json

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

import convserve
from convserve.bench import Bench, ClosedLoop
from convserve.bench.endpoint import Reply, with_tags
from convserve_models.errors import ModelError
from convserve_models.export import export_module
from convserve_models.export.gate import run_gate
from convserve_models.inference.heads import HEADS
from shades import SHADE_RECIPE
from support import convserve as command
from support import encode, serving

TAGS = ["red", "green", "blue"]
COLORS = np.random.default_rng(0).integers(0, 256, (200, 3), np.uint8)


def tagger(tags=3, *last):
    """Each tag says that its channel is over half."""
    dense = nn.Linear(3, tags)
    dense.weight.data, dense.bias.data = 8 * torch.eye(3)[:tags], torch.full([tags], -4.0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense, *last)


def by_pytorch(tags=3):
    images = torch.tensor(COLORS / 255).float()[..., None, None]
    return tagger(tags)(images).sigmoid().detach().numpy()


def export(network, out, **options):
    options = {"labels": TAGS[: network[2].out_features], "min_speedup": 0} | options
    return export_module(network, out, name=out.name, preprocess=SHADE_RECIPE, **options)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """With labels whose boundary is not quite the network's."""
    folder, lines = tmp_path_factory.mktemp("tagged"), ["path,label"]
    for n, color in enumerate(COLORS):
        (folder / f"{n:03}.png").write_bytes(encode(color.reshape(1, 1, 3)))
        lines.append(f"{n:03}.png," + "|".join(np.compress(truth()[n], TAGS)))
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


def truth():
    return COLORS + np.random.default_rng(1).normal(0, 20, COLORS.shape) > 128


@pytest.fixture(scope="module")
def bundles(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    manifests = [
        export(tagger(), folder / "asked", head="sigmoid", calibrate=photos),
        export(tagger(3, nn.Sigmoid()), folder / "final"),
        export(tagger(1, nn.Flatten(0)), folder / "single"),
    ]
    # A server that knows only format 1 would apply a softmax.
    assert {(each.head, each.format_version) for each in manifests} == {("sigmoid", 2)}
    assert 0 < manifests[0].variants["int8"].gate.fp32_correct < 136
    return folder


def test_every_way_gives_pytorchs_sigmoids(bundles, photos):
    file = photos / "007.png"
    with serving(*bundles.iterdir()) as server, convserve.Client(server.target) as client:
        assert {model.head for model in client.list_models()} == {"sigmoid"}
        for name, tags in (("asked", 3), ("final", 3), ("single", 1)):
            expected = pytest.approx(dict(zip(TAGS, by_pytorch(tags)[7], strict=False)), abs=1e-5)
            with convserve.load(bundles / name) as model:
                for result in (model.classify(file), client.classify(file, name)):
                    assert {p.label: p.probability for p in result.predictions} == expected
            _, reply = server.http(f"/v1/models/{name}/classify", file.read_bytes())
            assert {p["label"]: p["probability"] for p in reply["predictions"]} == expected


def test_the_csv_lists_every_tag(bundles, photos, tmp_path):
    command("classify", photos, "--local", bundles / "final", "--csv", file := tmp_path / "t.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert None not in rows[0]  # No cell lacks a column.
    expected = [set(np.compress(scores >= 0.5, TAGS)) for scores in by_pytorch()]
    assert [set(row["tags"].split("|")) - {""} for row in rows] == expected


def test_evaluate_matches_scikit_learn(bundles, photos, tmp_path):
    arguments = "evaluate", photos, "--local", bundles / "asked", "--against", "fast"
    report = json.loads(command(*arguments, "--json", "--html", tmp_path / "r.html").stdout)
    scores = by_pytorch()
    assert report["top1"] == pytest.approx(metrics.accuracy_score(truth(), scores >= 0.5))
    average = metrics.average_precision_score(truth(), scores)
    assert report["mean_average_precision"] == pytest.approx(average)
    precision, recall, *_ = metrics.precision_recall_fscore_support(truth(), scores >= 0.5)
    assert [tag["precision"] for tag in report["tags"]] == pytest.approx(precision)
    assert [tag["recall"] for tag in report["tags"]] == pytest.approx(recall)
    for row in report["tag_thresholds"]:
        found = scores >= row["threshold"]
        assert row["recall"] == pytest.approx(metrics.recall_score(truth(), found, average="micro"))
    assert report["against"]["agreement"] > 0.95
    assert "Mean average precision" in (tmp_path / "r.html").read_text()
    assert f"Mean average precision: {average:.1%}" in command(*arguments).stdout


@pytest.mark.parametrize(("yes", "no"), [("red", "other"), ("1", "0")])
def test_a_single_logit_takes_two_folders(bundles, tmp_path, yes, no):
    for n, (folder, red) in enumerate([(yes, 200), (yes, 100), (no, 10), (no, 20)]):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{n}.png").write_bytes(encode(np.uint8([[[red, 0, 0]]])))
    report = json.loads(
        command("evaluate", tmp_path, "--local", bundles / "single", "--json").stdout
    )
    assert (report["top1"], report["tags"][0]["recall"]) == (0.75, 0.5)


def test_a_head_that_the_network_or_the_labels_contradict_is_refused(photos, tmp_path):
    for network, options, message in (
        (tagger(3, nn.Sigmoid()), {"head": "softmax"}, "ends in a sigmoid"),
        (tagger(3, nn.Softmax(1)), {"head": "sigmoid"}, "ends in a softmax"),
        (tagger(), {"calibrate": photos}, "--head sigmoid"),
    ):
        with pytest.raises(ModelError, match=message):
            export(network, tmp_path / "out", **options)


def test_the_gate_sees_a_single_logit_change():
    fp32, head = {"logits": np.linspace(-3, 3, 100, dtype="f").reshape(-1, 1)}, HEADS["sigmoid"]
    shifted = {"logits": fp32["logits"] + 1}
    assert run_gate(head, fp32, shifted, None, None)[0].same_top1 == 83  # 17 lie in [-1, 0).
    exact, found = (
        torch.distributions.Bernoulli(logits=torch.tensor(o["logits"])) for o in (fp32, shifted)
    )
    expected = torch.distributions.kl_divergence(exact, found).mean().item()
    assert head.divergence(shifted, fp32) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("protocol", ["grpc", "http", "oip-grpc", "oip-http"])
def test_bench_evaluates_tags(bundles, photos, protocol):
    with serving(bundles / "final") as server:
        target = server.http_target if "http" in protocol else server.target
        bench = Bench(target, "final", protocol=protocol, images=photos, duration=0.2, warmup=0)
        report = bench.run(ClosedLoop(2))
    assert not report.changed_answers
    if protocol.startswith("oip"):  # It has no class names.
        assert (report.top1, "Tags need the protocol" in report.warnings[0]) == (None, True)
    else:
        assert report.top1 == pytest.approx(metrics.accuracy_score(truth(), by_pytorch() >= 0.5))


def test_bench_sees_a_single_logit_change():
    def reply(probability):
        return with_tags(Reply(0), [(0, probability)])

    assert reply(0.1).differs_from(reply(0.9))
    assert not reply(0.499).differs_from(reply(0.501))
