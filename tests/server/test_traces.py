"""Traces, as an OTLP receiver built on OpenTelemetry's own service definition gets them."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from convserve_proto.v1 import classifier_pb2 as pb
from convserve_proto.v1.classifier_pb2_grpc import ClassifierStub
from convserve_server.telemetry import traces
from support import serving, shade

TRACES, PARENT = ("1f" * 16, "2e" * 16), "3d" * 8


@contextlib.contextmanager
def over_grpc(received):
    class Receiver(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(request.resource_spans)
            return otlp.ExportTraceServiceResponse()

    otlp_grpc.add_TraceServiceServicer_to_server(
        Receiver(), server := grpc.server(ThreadPoolExecutor())
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port
    server.stop(0)


@contextlib.contextmanager
def over_http(received):
    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(otlp.ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize(
    ("protocol", "receiver"), [("grpc", over_grpc), ("http/protobuf", over_http)]
)
def test_the_callers_trace_goes_on_through_each_stage(shades_bundle, protocol, receiver):
    received, (first, second) = [], ({"traceparent": f"00-{t}-{PARENT}-01"} for t in TRACES)
    with receiver(received) as port:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "no_proxy": "127.0.0.1",
        }
        with serving(shades_bundle, env=env) as server, server.channel() as channel:
            server.http("/v1/models/shades/classify", shade(1), first)
            request = pb.ClassifyRequest(image={"encoded": shade(1)})
            ClassifierStub(channel).Classify(request, metadata=[*second.items()])

    resource = {each.key: each.value.string_value for each in received[0].resource.attributes}
    assert resource["service.name"] == "convserve"
    spans = [span for each in received for scope in each.scope_spans for span in scope.spans]
    for trace in TRACES:
        whole, *stages = sorted(
            (span for span in spans if span.trace_id.hex() == trace),
            key=lambda s: s.start_time_unix_nano,
        )
        assert (whole.name, whole.parent_span_id.hex()) == ("classify shades", PARENT)
        assert [stage.name for stage in stages] == ["queue", "decode", "inference"]
        assert {stage.parent_span_id for stage in stages} == {whole.span_id}
        assert stages[-1].end_time_unix_nano <= whole.end_time_unix_nano


def test_they_are_off_unless_asked_for(monkeypatch):
    assert not traces.wanted()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    assert traces.wanted()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert not traces.wanted()
