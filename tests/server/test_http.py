"""The plain HTTP API, and the page in a real browser."""

import dataclasses
import gzip
import http.client
import json
import subprocess
import zlib

import jsonschema
import openapi_spec_validator
import pytest

from support import SEVEN, eventually, needs, shade

CLASSIFY = "/v1/models/shades/classify"
FORM = {"Content-Type": "multipart/form-data; boundary=B"}


@needs("curl")
@pytest.mark.parametrize("upload", [("--data-binary", f"@{SEVEN}"), ("-F", f"image=@{SEVEN}")])
def test_curl_gets_what_the_python_client_gets(server, client, upload):
    url = f"{server.url}/v1/models/lenet5/classify?top_k=2&version=1"
    reply = json.loads(subprocess.check_output(["curl", "-sS", "--noproxy", "*", *upload, url]))
    expected = dataclasses.asdict(client.classify(SEVEN, "lenet5", top_k=2))
    assert reply.pop("timing").keys() == expected.pop("timing").keys()
    assert {"draft": False, "embedding": None} | reply == expected


def form(*dispositions):
    parts = (
        b"--B\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (d, shade(1))
        for d in dispositions
    )
    return b"".join(parts) + b"--B--\r\n"


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        (CLASSIFY, b"", {}, 400, "empty"),
        (CLASSIFY, b"cat.jpg", {}, 400, 'starts with the text "cat.jpg"'),
        (f"{CLASSIFY}?top_k=-1", shade(1), {}, 400, "whole number"),
        (f"{CLASSIFY}?topk=1", shade(1), {}, 400, "top_k"),
        (f"{CLASSIFY}?version=2", shade(1), {}, 404, "no version 2"),
        (CLASSIFY, None, {}, 405, "POST an image"),
        ("/classify", shade(1), {}, 404, "/v1/models/NAME/classify"),
        (CLASSIFY, form(b'name="a"; filename="a"', b'name="top_k"'), FORM, 400, "only files"),
        (CLASSIFY, form(b'name="image"'), FORM, 400, "only files"),
        (CLASSIFY, form(b'name="a"; filename="a"')[:90], FORM, 400, "Content-Type"),
        (CLASSIFY, shade(1), FORM, 400, "Content-Type"),
        (CLASSIFY, shade(1), {"Content-Type": "multipart/form-data"}, 400, "Content-Type"),
        (CLASSIFY, b"", {"Content-Length": 2**30}, 413, "64 MiB"),
        (CLASSIFY, gzip.compress(bytes(2**27), 1), {"Content-Encoding": "gzip"}, 413, "64 MiB"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_refusals_name_their_cause(server, path, body, headers, status, cause):
    found, reply = server.http(path, body, headers)
    assert (found, cause in reply["error"]) == (status, True), reply


def test_a_caller_that_hangs_up_costs_no_work(gated, gate):
    with gated() as server:
        connections = [http.client.HTTPConnection(server.http_target) for _ in range(2)]
        for queued, connection in enumerate(connections, start=1):
            connection.request("POST", CLASSIFY, shade(1))
            eventually(lambda n=queued: server.metric("convserve_queued_images") == n)
            eventually(lambda: "running" in server.log)
        connections[1].close()
        eventually(lambda: server.metric("convserve_requests_total", status="CANCELLED"))
        gate.unlink()
        eventually(lambda: server.metric("convserve_queued_images") == 0)
        assert server.log.count("running") == 1


def test_replies_follow_the_openapi_description(server):
    _, description = server.http("/openapi.json")
    openapi_spec_validator.validate(description)

    def checked(path, body=None, headers=None, query=""):
        status, reply = server.http(path.format(name="shades") + query, body, headers)
        response = description["paths"][path]["post" if body else "get"]["responses"][str(status)]
        schema = response["content"]["application/json"]["schema"]
        jsonschema.validate(reply, schema | {"components": description["components"]})
        return reply

    classify = "/v1/models/{name}/classify"
    several = form(b'name="a"; filename="a"', b'name="b"; filename="b"').replace(
        shade(1), b"bad", 1
    )
    bad, good = checked(classify, several, FORM)["results"]
    assert ("not a JPEG" in bad["error"], good["predictions"][0]["index"]) == (True, 1)
    assert len(checked(classify, shade(1), query="?batch=true&embedding=true")["results"]) == 1
    assert checked(classify, shade(1))["model"] == "shades"
    assert checked("/v1/models/{name}/labels")["labels"][9] == "shade 9"
    assert all(model["default"] for model in checked("/v1/models")["models"])
    assert checked("/healthz") | checked("/readyz") == {"live": True, "ready": True}


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ],
)
def test_a_compressed_body(server, encoding, pack):
    _, reply = server.http(CLASSIFY, pack(shade(7)), {"Content-Encoding": encoding})
    assert reply["predictions"][0]["index"] == 7
