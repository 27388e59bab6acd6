"""Metrics and logs."""

import contextlib
import json

from convserve import Client, ConvserveError
from support import SERVER_ENV, convserve, serving, shade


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
        facts = {"model": "shades", "version": "1", "precision": "fp32", "device": "cpu"}
        assert count("convserve_model_info", **facts) == count("convserve_ready") == 1


def test_every_line_of_a_json_log_is_json(shades_bundle):
    with serving(shades_bundle, "--log-format", "json", "--log-requests") as server:
        server.http("/v1/models/shades/classify", b"bad")
        server.process.terminate()
        server.process.wait(30)
        loaded, ready, request, *_ = map(json.loads, server.log.splitlines())
    assert (loaded["event"], loaded["model"], loaded["precision"]) == ("loaded", "shades", "fp32")
    assert (ready["level"], ready["grpc"]) == ("info", server.target)
    assert (request["api"], request["status"]) == ("http", "INVALID_ARGUMENT")

    process = convserve("serve", "nothing", "--log-format", "json", env=SERVER_ENV)
    assert (process.returncode, json.loads(process.stderr)["level"]) == (1, "critical")
