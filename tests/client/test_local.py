"""`convserve.load`"""

import dataclasses
import gc
import itertools
import queue
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import convserve
from shades import SHADES
from support import CAT, ROOT, SEVEN, eventually, shade, top1


@pytest.fixture(scope="module")
def model(shades_bundle):
    with convserve.load(shades_bundle, device="cpu") as loaded:
        yield loaded


def python(script):
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_results_and_errors_match_the_servers(model, client):
    images = [CAT, CAT.read_bytes(), Image.open(CAT), np.zeros((5, 9), np.uint8), Image.open(SEVEN)]
    images += [b"text", b"", "missing.png", np.zeros((9, 9, 3)), CAT.read_bytes()[:9000], None]
    ours, theirs = (
        list(each.classify_many(images, "shades", top_k=3, return_exceptions=True))
        for each in (model, client)
    )
    for local, served in zip(ours, theirs, strict=True):
        if isinstance(served, Exception):
            assert (type(local), str(local)) == (type(served), str(served))
            continue
        assert [p.label for p in local.predictions] == [p.label for p in served.predictions]
        assert local.predictions[0].probability == pytest.approx(
            served.predictions[0].probability, abs=1e-3
        )
        varying = {"predictions": None, "timing": None, "batch_size": 0}
        assert dataclasses.replace(local, **varying) == dataclasses.replace(served, **varying)
    assert model.list_models() == [m for m in client.list_models() if m.name == "shades"]


def test_threads_share_it_and_each_gets_its_own_answers(model):
    def caller(first):
        shades = [(first + n) % SHADES for n in range(400)]
        assert top1(model.classify_many(map(shade, shades))) == shades
        assert len(model.classify(shade(first), top_k=first + 1).predictions) == first + 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(caller, range(8)))


def test_a_source_that_raises_queue_empty_is_not_a_timeout(model):
    with pytest.raises(queue.Empty):
        list(model.classify_many(iter(queue.Queue().get_nowait, None)))


def test_a_folder_of_versions(reds):
    with convserve.load(reds) as latest, convserve.load(str(reds), version=1) as first:
        results = [each.classify(shade(30)) for each in (latest, first)]
        assert [(r.model, r.version) for r in results] == [("reds", 2), ("reds", 1)]
        assert top1(results) == [31, 30]
        for wrong in ({"version": 2}, {"model": "blues"}):
            with pytest.raises(convserve.ModelNotFoundError):
                first.classify(shade(1), **wrong)
    with pytest.raises(convserve.ModelNotFoundError, match="Its versions are: 1, 2"):
        convserve.load(reds, version=3)


def test_a_bundle_of_format_1_in_int8():
    with convserve.load(ROOT / "tests/bundles/format-1", precision="fast", device="cpu") as model:
        result = model.classify(shade(9))
    assert (result.precision, result.predictions[0].label) == ("int8", "shade 9")


def test_mistakes(model, shades_bundle, tmp_path):
    with pytest.raises(convserve.ModelNotFoundError, match="resnet50"):
        convserve.load("resnet51")
    for option, value in (("precision", "int8"), ("device", "gpu")):
        with pytest.raises(ValueError, match=f"not '{value}'"):
            convserve.load(shades_bundle, **{option: value})
    (shutil.copytree(shades_bundle, tmp_path / "b") / "model.weights").write_bytes(b"half")
    with pytest.raises(convserve.ConvserveError, match="damaged"):
        convserve.load(tmp_path / "b")
    with pytest.raises(convserve.DeadlineExceededError):
        model.classify(shade(1, size=(6000, 6000)), timeout=0)


def test_closing_or_dropping_it_ends_its_threads(shades_bundle):
    def workers():
        return {thread for thread in threading.enumerate() if thread.name == "worker"}

    before, model = workers(), convserve.load(shades_bundle)
    stream = model.classify_many(itertools.repeat(shade(1)))
    next(stream)
    assert workers() > before
    model.close()
    assert workers() <= before
    for call in (lambda: list(stream), lambda: model.classify(shade(1))):
        with pytest.raises(convserve.ConvserveError, match="closed"):
            call()

    assert top1(convserve.load(shades_bundle).classify_many([shade(2)] * 9)) == [2] * 9
    eventually(lambda: gc.collect() >= 0 and workers() <= before)


def test_it_needs_no_torch_or_server_survives_a_fork_and_exits_in_mid_stream(lenet_bundle):
    script = f"""
import itertools, os, sys, convserve
model = convserve.load({str(lenet_bundle)!r}, device="cpu")
def ask():
    print(model.classify({str(SEVEN)!r}).predictions[0].label, flush=True)
ask()
if not os.fork():
    ask()
    sys.exit()
assert os.wait()[1] == 0
next(stream := model.classify_many(itertools.repeat({str(SEVEN)!r})))
print(sorted({{"torch", "onnx", "convserve_server", "prometheus_client"}} & sys.modules.keys()))
"""
    assert python(script) == "7\n7\n[]\n"


def test_a_zoo_export_that_fails_gives_its_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("CONVSERVE_CACHE", str(tmp_path))
    with pytest.raises(convserve.ConvserveError, match="could not be downloaded"):
        convserve.load("resnet18")
