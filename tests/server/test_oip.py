"""The Open Inference Protocol, through NVIDIA's own client."""

import base64
import json
import queue
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from convserve_proto import byte_tensors
from convserve_server.api.http.oip_body import parse_request
from shades import SHADES
from support import ROOT, convserve, serving, shade

KSERVE = ROOT / ".venv-kserve/bin/python"
TENSOR = np.random.default_rng(0).normal(0.5, 0.2, (3, 3, 16, 16)).astype(np.float32)


class Triton:
    def __init__(self, api, server):
        self.api, self.is_http = api, api is tritonclient.http
        self.client = api.InferenceServerClient(
            server.http_target if self.is_http else server.target
        )

    def input(self, name, array, **options):
        tensor = self.api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        return tensor.set_data_from_numpy(array, **options)

    def infer(self, name, array, *outputs, model="shades", **options):
        return self.client.infer(
            model, [self.input(name, array)], outputs=outputs or None, **options
        )

    def describe(self, what, *names):
        method = getattr(self.client, f"get_{what}")
        return method(*names) if self.is_http else method(*names, as_json=True)


@pytest.fixture(params=[tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def triton(request, server):
    connected = Triton(request.param, server)
    yield connected
    connected.client.close()


def files(*images):
    return np.array(images, object).reshape(-1, 1)


def test_health_and_metadata(triton):
    client = triton.client
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("shades", "1")
    assert not client.is_model_ready("shades", "2")
    assert not client.is_model_ready("other")
    assert "classification" in triton.describe("server_metadata")["extensions"]
    assert "lenet5" in str(client.get_model_repository_index())

    metadata = triton.describe("model_metadata", "shades")
    assert metadata["versions"] == ["1"]
    assert [
        (t["name"], t["datatype"], list(map(int, t["shape"])))
        for t in metadata["inputs"] + metadata["outputs"]
    ] == [
        ("image", "BYTES", [-1, 1]),
        ("input", "FP32", [-1, 3, 16, 16]),
        ("probabilities", "FP32", [-1, SHADES]),
        ("logits", "FP32", [-1, SHADES]),
    ]
    config = triton.describe("model_config", "shades:tensor")
    config = config.get("config", config)
    assert [(i["name"], i["data_type"], i["format"]) for i in config["input"]] == [
        ("input", "TYPE_FP32", "FORMAT_NCHW")
    ]
    assert (config["max_batch_size"], len(config["output"])) == (1024, 1)


def test_files_get_the_native_apis_probabilities(triton, client):
    result = triton.infer("image", files(shade(3), shade(40)), request_id="mine")
    probabilities = result.as_numpy("probabilities")
    assert probabilities.argmax(axis=1).tolist() == [3, 40]
    for p in client.classify(shade(3), "shades").predictions:
        assert probabilities[0, p.index] == pytest.approx(p.probability, abs=1e-4)
    response = result.get_response() if triton.is_http else result.get_response(as_json=True)
    assert (response["id"], response["model_version"]) == ("mine", "1")


def test_a_tensor_gets_the_plain_exports_logits(triton, shades_bundle):
    (expected,) = onnxruntime.InferenceSession(shades_bundle / "model.onnx").run(
        None, {"input": TENSOR}
    )
    for model in ("shades", "shades:tensor"):
        logits = triton.infer("input", TENSOR, model=model, model_version="1").as_numpy("logits")
        np.testing.assert_allclose(logits, expected, rtol=1e-5, atol=1e-3)


def test_the_classification_extension_beside_a_plain_output(triton):
    asked = triton.api.InferRequestedOutput
    result = triton.infer(
        "image", files(shade(3), shade(40)), asked("probabilities", class_count=2), asked("logits")
    )
    texts = result.as_numpy("probabilities")
    assert (texts.shape, result.as_numpy("logits").shape) == ((2, 2), (2, SHADES))
    value, index, label = texts[1, 0].decode().split(":")
    assert (0.3 < float(value) < 1, index, label) == (True, "40", "shade 40")


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        ("input", TENSOR.transpose(0, 2, 3, 1), r"FP32 \[N, 3, 16, 16\]"),
        ("input", TENSOR.astype(np.float64), "FP64.*takes exactly one input"),
        ("input", TENSOR[0], "takes exactly one input"),
        ("data", TENSOR, "'data' has the type"),
        ("image", files(shade(1), b"text"), "Image 1: The data is not a JPEG"),
        ("image", files(*[b""] * 1025), "limit is 1024"),
    ],
    ids=["channels last", "type", "no batch", "name", "bad file", "too many"],
)
def test_what_does_not_fit_is_told_what_does(triton, name, array, cause):
    with pytest.raises(InferenceServerException, match=cause):
        triton.infer(name, array)


def test_unknown_names(triton):
    with pytest.raises(InferenceServerException, match="'probabilities', 'logits' and"):
        triton.infer("input", TENSOR, triton.api.InferRequestedOutput("output"))
    with pytest.raises(InferenceServerException, match="lenet5, shades"):
        triton.infer("input", TENSOR, model="other")
    with pytest.raises(InferenceServerException, match="whole number"):
        triton.infer("input", TENSOR, model_version="v1")


def test_a_stream_goes_on_after_errors(server):
    triton, replies = Triton(tritonclient.grpc, server), queue.Queue()
    with triton.client as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for model, image in ("shades", b"bad"), ("other", b""), ("shades", shade(8)):
            client.async_stream_infer(model, [triton.input("image", files(image))])
        bad, unknown, good = (replies.get(timeout=30) for _ in range(3))
    assert "not a JPEG" in str(bad)
    assert "no model" in str(unknown)
    assert good.as_numpy("probabilities").argmax() == 8


def test_rest_as_json_alone_and_compressed(server):
    triton = Triton(tritonclient.http, server)
    expected = triton.infer("input", TENSOR, request_compression_algorithm="gzip").as_numpy(
        "logits"
    )
    triton.client.close()
    for data in (TENSOR.tolist(), TENSOR.ravel().tolist()):
        tensor = {"name": "input", "datatype": "FP32", "shape": TENSOR.shape, "data": data}
        _, reply = server.http("/v2/models/shades/infer", json.dumps({"inputs": [tensor]}).encode())
        assert reply["outputs"][0]["data"] == pytest.approx(expected.ravel(), abs=1e-3)
    image = {"name": "image", "datatype": "BYTES", "shape": [1]}
    body = json.dumps({"inputs": [image | {"data": [base64.b64encode(shade(6)).decode()]}]})
    _, reply = server.http("/v2/models/shades/infer", body.encode())
    assert np.argmax(reply["outputs"][0]["data"]) == 6


JSON = st.recursive(
    st.none() | st.integers(-2, 2**65) | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@given(
    st.fixed_dictionaries(
        {
            "name": st.sampled_from(["image", "input"]),
            "datatype": st.sampled_from(["BYTES", "FP32"]),
            "shape": st.sampled_from([[1], [2, 1], [1, 3, 16, 16], [], [-1], [2**70, 1]]) | JSON,
        },
        optional={"data": JSON, "parameters": st.fixed_dictionaries({"binary_data_size": JSON})},
    ),
    st.binary(max_size=12),
    st.integers(-1, 1),
)
def test_a_malformed_rest_request_is_the_callers_fault(server, tensor, binary, off_by):
    text = json.dumps({"inputs": [tensor]}).encode()
    header = {"Inference-Header-Content-Length": len(text) + off_by}
    status, reply = server.http("/v2/models/shades/infer", text + binary, header)
    assert (status, list(reply)) == (400, ["error"])


@given(st.lists(st.binary(max_size=9), max_size=4), st.integers(1, 20))
def test_raw_bytes_are_tritons_and_are_read_whole_or_not_at_all(elements, cut):
    raw = byte_tensors.pack(elements)
    assert list(tritonclient.utils.deserialize_bytes_tensor(raw)) == elements
    assert byte_tensors.unpack(raw, len(elements)) == elements
    assert byte_tensors.unpack(raw + bytes(cut), len(elements)) is None
    assert not raw or byte_tensors.unpack(raw[:-cut], len(elements)) is None


def test_tensors_run_in_the_served_precision_from_the_bundle_that_was_loaded(tmp_path):
    for name in ("kept", "gone"):
        shutil.copytree(ROOT / "tests/bundles/format-1", tmp_path / name)
    manifest = tmp_path / "gone/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"name": "gone"}))
    with serving(tmp_path / "kept", tmp_path / "gone", "--precision", "fast") as server:
        triton = Triton(tritonclient.grpc, server)
        kept = json.loads((tmp_path / "kept/manifest.json").read_text())["name"]
        shutil.rmtree(tmp_path / "kept")
        response = triton.infer("input", TENSOR, model=kept).get_response()
        assert response.parameters["precision"].string_param == "int8"
        (tmp_path / "gone/model.int8.weights").write_bytes(b"overwritten")
        with pytest.raises(
            InferenceServerException, match="could not be loaded for tensor input"
        ) as failure:
            triton.infer("input", TENSOR, model="gone")
        assert str(tmp_path) not in str(failure.value)


@pytest.mark.parametrize("order", [1, -1])
def test_tritonclient_and_convserve_in_one_process(order):
    modules = ["tritonclient.grpc", "convserve, convserve.bench, convserve_server.app"][::order]
    assert subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"]).returncode == 0


@pytest.mark.parametrize(
    ("protocol", "model", "per_call"),
    [("oip-grpc", "shades", 3), ("oip-http", "shades", 3), ("http", "shades", 1)],
)
def test_the_tester_speaks_each_protocol(server, tmp_path, protocol, model, per_call):
    for n in range(4):
        (tmp_path / f"{n}.png").write_bytes(shade(10 * n))
    (tmp_path / "labels.txt").write_text("0\n10\n20\n63\n")
    target = server.target if protocol == "oip-grpc" else server.http_target
    options = "--images", tmp_path, "--duration", 0.3, "--warmup", 0, "--images-per-call", per_call
    process = convserve(
        "bench", "--protocol", protocol, "--target", target, "--model", model, *options, "--json"
    )
    report = json.loads(process.stdout)
    assert (report["errors"], report["top1"], report["images"] > 0) == (0, 0.75, True)


TEXT = base64.b64encode(PICTURE := shade(9) + b"\xfb\xff" * 40).decode()


@pytest.mark.parametrize(
    "element",
    [
        base64.encodebytes(PICTURE).decode(),
        base64.urlsafe_b64encode(PICTURE).decode(),
        f"data:image/png;base64,{TEXT}",
        {"b64": TEXT},
    ],
    ids=["lines", "url-safe", "data-url", "object"],
)
def test_base64_as_clients_write_it(server, element):
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [element]}
    body = {"inputs": [image | {"parameters": None}], "parameters": None}
    _, reply = server.http("/v2/models/shades/infer", json.dumps(body).encode())
    assert np.argmax(reply["outputs"][0]["data"]) == 9


def test_a_raw_binary_request(server):
    headers = {"Inference-Header-Content-Length": 0}
    _, reply = server.http("/v2/models/shades/infer", shade(9), headers)
    assert np.frombuffer(reply[-4 * SHADES :], "<f4").argmax() == 9


def test_long_json_is_read_in_pieces_that_join_up():
    values = np.random.default_rng(0).normal(size=(300, 400)).astype(np.float32)
    data = np.random.default_rng(0).bytes(1_000_001)
    inputs = [
        {"name": "input", "datatype": "FP32", "shape": [1], "data": values.tolist()},
        {
            "name": "image",
            "datatype": "BYTES",
            "shape": [1],
            "data": [base64.encodebytes(data).decode()],
        },
    ]
    _, (numbers, files) = parse_request(json.dumps({"inputs": inputs}, indent=1).encode(), 0)
    assert (numbers.data.tolist(), files.data) == (values.ravel().tolist(), [data])


@pytest.mark.skipif(not KSERVE.exists(), reason="needs kserve's own environment")
def test_kserves_own_client(server):
    script = f"""
import asyncio, kserve, numpy as np
async def main(url):
    client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    assert await client.is_server_ready(url) and await client.is_server_live(url)
    assert await client.is_model_ready(url, "shades")
    tensor = kserve.InferInput("input", [1, 3, 16, 16], "FP32")
    tensor.set_data_from_numpy(np.full((1, 3, 16, 16), 38 / 255, np.float32))
    reply = await client.infer(url, kserve.InferRequest("shades", [tensor]), model_name="shades")
    print(reply.outputs[0].as_numpy().argmax())
asyncio.run(main({server.url!r}))
"""
    assert subprocess.check_output([KSERVE, "-c", script], text=True).split()[-1] == "9"
