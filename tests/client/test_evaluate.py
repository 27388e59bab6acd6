import json
import random
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from sklearn import calibration, metrics

from convserve import load
from convserve_proto import statistics
from shades import SHADES, export_shades
from support import assert_refused, convserve, encode, needs, shade


def evaluate(*arguments):
    process = convserve("evaluate", *arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Images of every redness, so that the confidence varies. A third of the labels are wrong."""
    folder, rng, lines = tmp_path_factory.mktemp("noisy"), random.Random(0), ["label,path"]
    for n in range(400):
        red = rng.randrange(200)
        (folder / f"{n}.png").write_bytes(encode(Image.new("RGB", (8, 8), (red, 0, 0))))
        lines.append(f"shade {red // 4 + rng.choice([0, 0, 0, 0, 1, 9])},{n}.png")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    for n in range(26):
        (folder / f"shade {n}").mkdir()
        (folder / f"shade {n}/a.png").write_bytes(shade(n))
    return folder


def test_the_figures_match_scikit_learn(noisy, reds, versions):
    truth = [
        int(line[6:].split(",")[0]) for line in (noisy / "labels.csv").read_text().split("\n")[1:]
    ]
    scores = np.zeros((400, SHADES))
    with load(reds) as model:
        for n in range(400):
            for each in model.classify(noisy / f"{n}.png", top_k=SHADES).predictions:
                scores[n, each.index] = each.probability
    best, confidence = scores.argmax(axis=1), scores.max(axis=1)
    classes = np.union1d(truth, best)

    for place in (["--local", reds], ["--target", versions.target]):
        found = evaluate(noisy, *place)
        assert (found["images"], found["top1"]) == (400, metrics.accuracy_score(truth, best))
        assert found["top5"] == metrics.top_k_accuracy_score(
            truth, scores, k=5, labels=range(SHADES)
        )
        balanced = metrics.recall_score(truth, best, average="macro", labels=np.unique(truth))
        assert found["balanced_top1"] == pytest.approx(balanced)

        precision, recall, _, support = metrics.precision_recall_fscore_support(
            truth, best, zero_division=np.nan
        )
        for name, expected in (
            ("index", classes),
            ("precision", precision),
            ("recall", recall),
            ("images", support),
        ):
            np.testing.assert_allclose(
                np.array([c[name] for c in found["classes"]], float), expected
            )

        matrix = metrics.confusion_matrix(truth, best, labels=range(SHADES))
        np.fill_diagonal(matrix, 0)
        pairs = {(c["index"], c["predicted_index"]): c["images"] for c in found["confusions"]}
        assert pairs == {(a, b): matrix[a, b] for a, b in np.argwhere(matrix)}
        assert list(pairs.values()) == sorted(pairs.values(), reverse=True)

        right, mean = calibration.calibration_curve(best == truth, confidence, n_bins=10)
        assert [b["top1"] for b in found["reliability"]] == pytest.approx(right)
        assert [b["confidence"] for b in found["reliability"]] == pytest.approx(mean, abs=1e-3)
        half = next(each for each in found["thresholds"] if each["confidence"] == 0.5)
        assert 0 < half["kept"] == (confidence >= 0.5).mean() < 1
        assert half["top1"] == metrics.accuracy_score(truth, best, sample_weight=confidence >= 0.5)
        probabilities = [each["probability"] for each in found["mistakes"]]
        assert probabilities == pytest.approx(
            sorted(confidence[best != truth], reverse=True), abs=1e-3
        )


@given(st.integers(0, 3000), st.integers(1, 3000))
def test_the_interval_and_the_p_value_match_scipy(a, b):
    reference = stats.binomtest(a, a + b)
    assert statistics.p_value(a, b) == pytest.approx(reference.pvalue, rel=1e-6, abs=1e-300)
    expected = reference.proportion_ci(method="wilson")
    assert statistics.share_interval(a, a + b) == pytest.approx(tuple(expected), abs=1e-9)


def test_the_interval_of_a_difference_covers_the_truth_95_times_in_100():
    draws = np.random.default_rng(0).multinomial(300, [0.06, 0.03, 0.91], 4000)
    intervals = [statistics.difference_interval(int(a), int(b), 300) for a, b, _ in draws]
    assert np.mean([low <= 0.03 <= high for low, high in intervals]) == pytest.approx(
        0.95, abs=0.015
    )


def test_two_versions_image_by_image(clean, reds, versions):
    for place in (
        ["--local", reds, "--against", 1],
        ["--local", reds / "2", "--against", reds / "1"],
        ["--target", versions.target, "--against", "reds:1"],
        ["--target", versions.target, "--against", reds / "1"],
    ):
        against = evaluate(clean, *place)["against"]
        assert [each["label"] for each in against["broken"]] == [
            f"shade {n}" for n in range(20, 26)
        ]
        assert (against["mended"], against["top1"], against["significant"]) == ([], 1, True)
        assert (against["difference"], against["p_value"]) == pytest.approx((-6 / 26, 2 / 2**6))
    text = convserve(
        "evaluate", clean, "--target", versions.target, "--version", 1, "--against", 2
    ).stdout
    assert "Only this model is correct on 6 of the images, and only the other on 0." in text
    assert "This model is significantly better" in text


def test_classes_in_another_order_are_compared_by_name(clean, shades_bundle, tmp_path):
    other = export_shades(tmp_path / "other", order=range(24, -1, -1))
    against = evaluate(clean, "--local", shades_bundle, "--against", other)["against"]
    assert [(c["predicted"], c["against"]) for c in against["changed"]] == [
        ("shade 25", "shade 24")
    ]
    assert (against["same_class_names"], against["significant"]) == (False, False)


def test_two_precisions_with_no_labels(tmp_path, pytestconfig):
    for n in range(10):
        (tmp_path / f"{n}.png").write_bytes(shade(n))
    local = ["--local", pytestconfig.rootpath / "tests/bundles/format-1", "--device", "cpu"]
    found = evaluate(tmp_path, *local, "--precision", "fast", "--against", "fp32")
    assert (found["model"]["precision"], found["against"]["model"]["precision"]) == ("int8", "fp32")
    assert (found["images"], found["top1"], found["against"]["agreement"]) == (10, None, 1)
    assert_refused(convserve("evaluate", tmp_path, *local), "have no labels", "labels.csv")
    assert_refused(
        convserve("evaluate", tmp_path, *local, "--against", "fast", "--min-top1", 0), "no labels"
    )


def test_the_exit_code(clean, reds, versions, tmp_path):
    assert convserve("evaluate", clean, "--local", reds, "--min-top1", 0.76).returncode == 0
    assert_refused(
        convserve("evaluate", clean, "--local", reds, "--min-top1", 0.77), "76.92%, under"
    )
    assert_refused(
        convserve("evaluate", clean, "--target", versions.target, "--against", "fast"), "--local"
    )
    (shutil.copytree(clean, tmp_path / "copy") / "shade 1/b.png").write_bytes(b"bad")
    process = convserve("evaluate", tmp_path / "copy", "--local", reds, "--json")
    assert_refused(process, "1 of the images could not be read")
    found = json.loads(process.stdout)
    assert (found["images"], found["unreadable"][0]["file"]) == (
        26,
        f"{tmp_path}/copy/shade 1/b.png",
    )


@needs("chromium")
def test_the_page_in_a_browser(noisy, reds, tmp_path):
    from playwright.sync_api import sync_playwright

    markup, file = '"><img src=x>', tmp_path / "report.html"
    manifest = shutil.copytree(reds, tmp_path / "reds") / "2/manifest.json"
    manifest.write_text(manifest.read_text().replace('"shade ', json.dumps(markup)[:-1]))
    folder = shutil.copytree(noisy, tmp_path / markup)
    (folder / "labels.csv").write_text((noisy / "labels.csv").read_text().replace("shade ", ""))
    command = ["evaluate", folder, "--local", tmp_path / "reds", "--against", 1, "--html", file]
    assert convserve(*command).returncode == 0
    assert_refused(convserve(*command), "--force")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 390, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert (
            page.evaluate("[...document.images].map(i => i.naturalWidth)")
            == [8] * page.locator(".gallery figure").count()
        )
        assert page.locator(".gallery").last.locator("img").count() == 24
        assert page.locator(".matrix th[scope=row]").first.inner_text().startswith(markup)
        assert page.get_by_role("img", name="Reliability").is_visible()
        assert page.get_by_role("img", name="Confusion map").is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
