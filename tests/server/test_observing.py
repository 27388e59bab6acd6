"""Metrics and logs."""

import contextlib
import http.client
import json
from types import SimpleNamespace

import prometheus_client
from PIL import Image

from convserve import Client, ConvserveError
from convserve_proto.v1 import classifier_pb2 as pb
from convserve_proto.v1.classifier_pb2_grpc import ClassifierStub
from convserve_server.telemetry import series
from convserve_server.telemetry.counts import ModelCounts
from support import CAT, SERVER_ENV, convserve, encode, serving, shade

_TIFF = encode(Image.open(CAT), "TIFF", compression="tiff_lzw")
DAMAGED_TIFF = _TIFF[:8] + b"\xff" * 500 + _TIFF[508:]


def test_metrics_count_what_happened_and_callers_cannot_add_series(shades_bundle):
    with serving(shades_bundle) as server, Client(server.target) as client:

        def mischief(n):
            with contextlib.suppress(ConvserveError):
                client.classify(shade(1), f'x{n}"}} 1\n')
            server.http(f"/v1/models/y{n}/classify", shade(1))
            server.http(f"/z{n}")
            return server.http("/metrics")[1].count(b"\n")

        for image in (shade(1), shade(2), b"bad"):
            with contextlib.suppress(ConvserveError):
                client.classify(image)
        server.http("/v1/models/shades/classify", shade(3))
        assert mischief(0) == mischief(1) == mischief(2)

        count = server.metric
        assert count("convserve_requests_total", api="grpc", model="shades", status="OK") == 2
        assert count("convserve_requests_total", api="http", model="shades", status="OK") == 1
        assert count("convserve_requests_total", model="shades", status="INVALID_ARGUMENT") == 1
        assert count("convserve_requests_total", model="", status="NOT_FOUND") == 6
        assert count("convserve_images_total", status="OK") == 3
        assert count("convserve_batch_size_bucket", le="1.0") == 3
        assert count("convserve_request_seconds_count") == 3
        for stage in ("queue", "decode", "inference"):
            spent = count("convserve_stage_seconds_sum", stage=stage)
            assert 0 < spent < count("convserve_request_seconds_sum")
        assert count("convserve_predictions_total", version="1", label="shade 2") == 1
        assert [count("convserve_confidence_bucket", le=le) for le in ("0.5", "0.6")] == [0, 3]
        facts = {"model": "shades", "version": "1", "precision": "fp32", "device": "cpu"}
        assert count("convserve_model_info", **facts) == count("convserve_ready") == 1


def test_every_line_of_a_json_log_is_json(shades_bundle):
    with serving(shades_bundle, "--log-format", "json", "--log-requests") as server:
        server.http("/v1/models/shades/classify", b"bad", {"X-Request-ID": "mine\tx"})
        server.http("/v1/models/shades/classify", DAMAGED_TIFF)
        server.process.terminate()
        server.process.wait(30)
        loaded, ready, request, *rest = map(json.loads, server.log.splitlines())
    assert (loaded["event"], loaded["model"], loaded["precision"]) == ("loaded", "shades", "fp32")
    assert (ready["level"], ready["grpc"]) == ("info", server.target)
    assert (request["api"], request["status"]) == ("http", "INVALID_ARGUMENT")

    assert request["request_id"] == "mine_x"
    assert "stderr" in [line.get("event") for line in rest]  # libtiff's own complaint.

    process = convserve("serve", "nothing", "--log-format", "json", env=SERVER_ENV)
    assert (process.returncode, json.loads(process.stderr)["level"]) == (1, "critical")


def test_a_requests_id_comes_back_on_both_ports(server):
    with contextlib.closing(http.client.HTTPConnection(server.http_target)) as connection:
        connection.request("POST", "/v1/models/none/classify", b"", {"X-Request-ID": "a-1"})
        assert connection.getresponse().headers["X-Request-ID"] == "a-1"
    with server.channel() as channel:
        for image in (shade(1), b"bad"):
            request = pb.ClassifyRequest(query={"model": "shades"}, image={"encoded": image})
            call = ClassifierStub(channel).Classify.future(
                request, metadata=[("x-request-id", "b-2")]
            )
            assert dict(call.trailing_metadata())["x-request-id"] == "b-2"


def test_classes_and_old_versions_make_a_bounded_number_of_series():
    answers = [SimpleNamespace(classes=[n], probabilities=[1]) for n in range(1000)]
    for version in range(1, 31):
        counts = ModelCounts("many", version, [*map(str, range(1000))], "softmax", False)
        counts.batch(answers, (0, 0, 0), images=True)
        series.forget_old_versions({counts.series})
    text = prometheus_client.generate_latest().decode()
    assert text.count("convserve_predictions_total{") == 11 * 201
    assert '{label="(other)",model="many",version="30"} 800' in text
