"""OpenTelemetry traces, which the standard OTEL_* variables turn on.

A request's spans are made once it has ended, from the times that its answer holds anyway.
"""

import importlib.metadata
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convserve_server.errors import ServeError

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_OUR_FAULTS = ("INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED")
_FLUSH_SECONDS = 2


class Step(NamedTuple):
    name: str
    began: float  # By time.perf_counter.
    ended: float


def wanted() -> bool:
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "")
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or exporter == "none"
    return not disabled and bool(exporter or any(map(os.environ.get, _ENDPOINTS)))


class Tracer:
    def __init__(self) -> None:
        try:
            from opentelemetry import propagate, trace
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError as error:
            raise ServeError(
                "The OTEL_* variables ask for traces, but OpenTelemetry is not installed. Install "
                "convserve with the `otel` extra, or set OTEL_SDK_DISABLED=true."
            ) from error
        self._propagate, self._trace = propagate, trace
        if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
            os.environ.setdefault("OTEL_SERVICE_NAME", "convserve")
        self._provider = TracerProvider(shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("convserve")

    def record(
        self,
        headers: Mapping[str, str],
        whole: Step,
        stages: Sequence[Step],
        facts: Mapping[str, str | int],
    ) -> str:
        """Returns the trace's id."""
        offset = time.time_ns() - time.perf_counter_ns()

        def nanoseconds(moment: float) -> int:
            return offset + round(moment * 1e9)

        span = self._tracer.start_span(
            whole.name,
            self._propagate.extract(headers),
            self._trace.SpanKind.SERVER,
            {f"convserve.{name}": value for name, value in facts.items()},
            start_time=nanoseconds(whole.began),
        )
        if facts["status"] in _OUR_FAULTS:
            span.set_status(self._trace.StatusCode.ERROR)
        parent = self._trace.set_span_in_context(span)
        for name, began, ended in stages if span.is_recording() else ():
            stage = self._tracer.start_span(name, parent, start_time=nanoseconds(began))
            stage.end(nanoseconds(ended))
        span.end(nanoseconds(whole.ended))
        return f"{span.get_span_context().trace_id:032x}"

    def flush(self) -> None:
        """A receiver that is down must not hold up the exit."""
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _exporter() -> Any:
    """By the name under which OpenTelemetry's packages register it."""
    name = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    if name == "otlp":
        variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
        protocol = next(filter(None, map(os.environ.get, variables)), "grpc")
        name = f"otlp_proto_{protocol.removesuffix('/protobuf')}"
    for entry in importlib.metadata.entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry.load()()
    raise ServeError(
        f"No OpenTelemetry exporter named {name!r} is installed. Use OTEL_TRACES_EXPORTER=otlp, "
        "with the protocol grpc or http/protobuf."
    )
