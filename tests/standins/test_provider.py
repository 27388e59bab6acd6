"""The real CUDA provider under a real server, on stand-ins for NVIDIA's libraries.

Nothing is computed, so these show what a GPU would be asked to do, and not its answers.
"""

import collections
import json
import math
import shutil

import numpy as np
import onnx
import pytest
import torch
import tritonclient.grpc as triton

from convserve import Client
from convserve_models.bundle import read_manifest
from networks import export_network, shade_network
from support import CAT, ROOT, SERVER_ENV, assert_refused, convserve, serving
from variety import KINDS, export_kind

STANDINS = ROOT / ".venv-standins"
ORDERS_BYTES = 32 * 48  # What the resizing kernel is told about a batch.


@pytest.fixture
def log(tmp_path):
    return tmp_path / "calls"


@pytest.fixture
def env(log):
    return SERVER_ENV | {
        "PYTHONPATH": f"{STANDINS}:{ROOT}/tests/standins/python",
        "LD_LIBRARY_PATH": str(STANDINS / "lib"),
        "STANDIN_LOG": str(log),
    }


def taking_any_answer(bundle):
    manifest = json.loads((file := bundle / "manifest.json").read_text())
    for variant in manifest["variants"].values():
        variant["tolerance"] = 1e30
    file.write_text(json.dumps(manifest))
    return bundle


@pytest.fixture(scope="module", params=KINDS)
def bundle(request, tmp_path_factory):
    folder = export_kind(request.param, tmp_path_factory.mktemp("bundles"))
    yield taking_any_answer(folder)
    shutil.rmtree(folder)


def taken(log):
    """The numbers noted for each kind of event since the last time."""
    events = collections.defaultdict(list)
    for name, number in map(str.split, log.read_text().splitlines()):
        events[name].append(int(number))
    log.write_text("")
    return events


@pytest.mark.parametrize("flags", [[], ["--cuda-fast-path"]], ids=["plain", "fast path"])
@pytest.mark.parametrize(("precision", "runs_in"), [("fp32", "fp32"), ("fast", "fp16")])
def test_what_the_gpu_is_asked_to_do(bundle, precision, runs_in, flags, env, log):
    manifest, branches = read_manifest(bundle), bundle.name == "branching"
    captured = bool(flags) and not branches
    with (
        serving(bundle, "--device", "cuda", "--precision", precision, *flags, env=env) as server,
        Client(server.target) as client,
    ):
        start = taken(log)
        result = client.classify(CAT, embedding=True)
        warm = taken(log)
        assert ("runs without CUDA graphs" in server.log) == (bool(flags) and branches)
    runs_in = "fp32" if branches else runs_in  # Export makes no fp16 variant of a branch.
    assert (result.device, result.precision) == ("cuda", runs_in)

    # Every convolution is on the GPU, and on tensor cores only in fp16: in FP32 they mean TF32.
    graph = onnx.load(bundle / "model.onnx", load_external_data=False).graph
    convolutions = sum(node.op_type == "Conv" for node in graph.node)
    wanted, other = "tensor-core-convolution", "ordinary-convolution"
    if runs_in == "fp32":
        wanted, other = other, wanted
    assert (len(start[wanted]) >= 8 * convolutions, start[other]) == (True, [])

    assert len(start["capture"]) == (8 if captured else 0)
    assert len(warm["cudaGraphLaunch"]) == (1 if captured else 0)
    assert len(warm[wanted]) == (0 if captured else convolutions)
    assert not warm["allocate"]
    pixels = math.prod(manifest.preprocessing.shape)
    outputs = [4 * len(manifest.labels), 4 * len(result.embedding)]
    inputs = [ORDERS_BYTES + pixels, pixels] if flags else [pixels]
    if branches:  # The condition goes to the CPU as well.
        warm["copy"].remove(1)
    assert sorted(warm["copy"]) == sorted(inputs + outputs)


def test_tensors_get_captured_graphs_too(shades_bundle, env, log, tmp_path):
    bundle = taking_any_answer(shutil.copytree(shades_bundle, tmp_path / "shades"))
    tensor = triton.InferInput("input", [1, 3, 16, 16], "FP32")
    tensor.set_data_from_numpy(values := np.ones((1, 3, 16, 16), np.float32))
    with (
        serving(bundle, "--device", "cuda", "--cuda-fast-path", env=env) as server,
        triton.InferenceServerClient(server.target) as client,
    ):
        for _ in range(2):
            taken(log)
            assert client.infer("shades", [tensor]).as_numpy("logits").shape == (1, 64)
    warm = taken(log)
    assert (warm["cudaGraphLaunch"], warm["copy"][0], warm["allocate"]) == ([0], values.nbytes, [])


def test_real_computation_is_not_left_to_the_cpu(env, tmp_path):
    class Arctangent(torch.nn.Module):
        def forward(self, logits):
            return logits.atan()

    export_network(shade_network().append(Arctangent()), bundle := tmp_path / "shades")
    process = convserve("serve", taking_any_answer(bundle), "--device", "cuda", env=env)
    assert_refused(process, "no CUDA kernel for this network's Atan", "--device cpu")
    assert "nvidia-smi" not in process.stderr


def test_wrong_answers_are_refused(shades_bundle, env):
    process = convserve("serve", shades_bundle, "--device", "cuda", env=env)
    assert_refused(process, "gives wrong answers on this cuda")


@pytest.mark.parametrize("library", ["libcuda.so.1", "libcublasLt.so.13"])
def test_a_missing_library_is_named(shades_bundle, env, tmp_path, library):
    others = shutil.copytree(STANDINS / "lib", tmp_path / "lib")
    (others / library).unlink()
    env["LD_LIBRARY_PATH"] = str(others)
    process = convserve("serve", shades_bundle, "--device", "cuda", env=env)
    assert_refused(process, f"CUDA can't be used. {library}: cannot open")


def test_an_old_driver_is_named(shades_bundle, env):
    env["STANDIN_ERROR"] = cause = "CUDA driver version is insufficient"
    assert_refused(convserve("serve", shades_bundle, "--device", "cuda", env=env), cause)
    with serving(shades_bundle, "--device", "auto", env=env) as server:
        assert "fp32 on cpu" in server.log
