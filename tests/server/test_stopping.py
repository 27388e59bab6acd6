"""SIGTERM, and restarts."""

import collections
import contextlib
import http.client
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from convserve import Client, UnavailableError
from shades import SHADES
from support import eventually, serving, shade, top1


def test_it_turns_not_ready_goes_on_serving_and_then_drains(gated, gate):
    with gated("--drain-delay", 2) as server, Client(server.target, retries=0) as client:
        with ThreadPoolExecutor() as threads:
            before = threads.submit(client.classify, shade(1))
            eventually(lambda: "running" in server.log)
            half_sent = http.client.HTTPConnection(server.http_target)
            headers = {"Content-Length": len(image := shade(3))}
            half_sent.request("POST", "/v1/models/shades/classify", image[:9], headers)

            server.process.terminate()
            eventually(lambda: server.http("/readyz")[0] == 503)
            assert server.http("/healthz")[0] == 200
            during = threads.submit(client.classify, shade(2))
            with pytest.raises(UnavailableError):
                eventually(lambda: not client.list_models())
            half_sent.send(image[9:])
            gate.unlink()
            assert top1([before.result(), during.result()]) == [1, 2]
        assert json.load(half_sent.getresponse())["predictions"][0]["index"] == 3
        assert server.process.wait(30) == 0


def test_an_endless_stream_gets_an_answer_for_all_that_was_admitted(shades_bundle):
    with serving(shades_bundle, "--drain-timeout", 4) as server:
        with Client(server.target, retries=0) as client:
            results = client.classify_many(itertools.repeat(shade(7)))
            answers = [next(results)]
            server.process.terminate()
            with pytest.raises(UnavailableError, match="shutting down"):
                collections.deque(map(answers.append, results))
        assert server.process.wait(30) == 0
        assert int(re.search(r"admitted: (\d+)", server.log)[1]) == len(answers)


def test_classify_many_outlives_a_crash_with_no_image_lost_or_repeated(connect, shades_bundle):
    images = [shade(n % SHADES) if n % 50 else b"bad" for n in range(4000)]
    with serving(shades_bundle) as first, ThreadPoolExecutor() as thread:
        outcomes = connect(first.target).classify_many(iter(images), return_exceptions=True)
        found = list(itertools.islice(outcomes, 500))
        first.process.kill()
        first.process.wait()
        with contextlib.ExitStack() as stack:
            second = thread.submit(
                stack.enter_context, serving(shades_bundle, "--port", first.port)
            )
            try:
                found += outcomes
            finally:
                second.result()
    assert [isinstance(o, Exception) or o.predictions[0].index for o in found] == [
        n % SHADES if n % 50 else True for n in range(4000)
    ]


def test_a_call_that_is_not_ours_to_answer_does_not_hold_up_the_exit(shades_bundle):
    with (
        serving(shades_bundle, "--drain-timeout", 3600) as server,
        server.channel() as channel,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.process.wait(60) == 0


def test_the_drain_has_an_end(gated, gate):
    with gated("--drain-timeout", 1) as server, Client(server.target, retries=0) as client:
        with ThreadPoolExecutor() as thread:
            call = thread.submit(client.classify, shade(1))
            eventually(lambda: "running" in server.log)
            server.process.terminate()
            assert isinstance(call.exception(), UnavailableError)
        gate.unlink()
        assert server.process.wait(60) == 0
