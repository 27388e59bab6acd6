"""The gRPC port: convserve.v1, the Open Inference Protocol, health and reflection."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from convserve_proto import KEEPALIVE_MS, MAX_MESSAGE_BYTES, OIP_SERVICE_NAME, SERVICE_NAME
from convserve_server.api import ports
from convserve_server.api.grpc.exchange import Context, abort
from convserve_server.api.grpc.handlers import Handler, Handlers
from convserve_server.api.grpc.native import native_methods
from convserve_server.api.grpc.oip import oip_methods
from convserve_server.api.security import Security
from convserve_server.errors import UnauthenticatedError
from convserve_server.scheduling.service import Service
from convserve_server.settings import Settings
from convserve_server.telemetry.call import Call

_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # Otherwise a second server silently takes half of the calls.
    "grpc.server_handshake_timeout_ms": 10_000,
    # How much of a stream is buffered before it is read. Bandwidth probing would let that grow.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2**20,
    "grpc.http2.max_frame_size": 2**20,
    "grpc.http2.min_ping_interval_without_data_ms": KEEPALIVE_MS // 2,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.keepalive_time_ms": 3 * KEEPALIVE_MS,  # Detects clients that have vanished.
}
_PROBES = (
    f"/{health.SERVICE_NAME}/",
    f"/{OIP_SERVICE_NAME}/ServerLive",
    f"/{OIP_SERVICE_NAME}/ServerReady",
)
_STREAM_DRAIN_SECONDS = 5
_SETTLE_SECONDS = 0.5


class GrpcServer:
    def __init__(
        self, service: Service, security: Security, settings: Settings, cores: int
    ) -> None:
        interceptors = [_KeyCheck(security)] if security.needs_key else []
        age = "grpc.max_connection_age_ms", round(settings.max_connection_seconds * 1000)
        most = "grpc.max_allowed_incoming_connections", ports.max_connections()
        self._server = server = grpc.aio.server(
            options=[*_OPTIONS.items(), age, most], interceptors=interceptors
        )
        self._handlers = handlers = Handlers(service, security, cores)
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(name, methods(service, handlers))
                for name, methods in (
                    (SERVICE_NAME, native_methods),
                    (OIP_SERVICE_NAME, oip_methods),
                )
            ]
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )

        host, port, tls = settings.host, settings.port, security.grpc_tls
        ports.listen(host, port, "--port").close()  # gRPC's own error gives no cause.
        wanted = ports.address(host, port)
        try:
            port = server.add_secure_port(wanted, tls) if tls else server.add_insecure_port(wanted)
        except RuntimeError as error:
            raise ports.cant_listen(host, port, "--port", error) from error
        self.address = ports.address(host, port)

    async def start(self) -> None:
        await self.set_ready(False)
        await self._server.start()

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE_NAME, OIP_SERVICE_NAME):
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self, seconds: float) -> None:
        """A stream may be endless, so it is ended early, between two requests."""
        delay = min(_STREAM_DRAIN_SECONDS, seconds / 2)
        asyncio.get_running_loop().call_later(delay, self._handlers.drain_streams)
        stopped = asyncio.create_task(self._server.stop(seconds))
        # gRPC would also wait for health watchers, and for a rare call that arrives at the very
        # moment of stopping, which it neither delivers nor refuses. Those are canceled.
        await asyncio.wait([stopped], timeout=_SETTLE_SECONDS)  # Calls on their way arrive.
        await self._handlers.until_idle()
        await asyncio.wait([stopped], timeout=_SETTLE_SECONDS)  # The last replies leave.
        await self._server.stop(0)
        await stopped


class _KeyCheck(grpc.aio.ServerInterceptor):
    """It runs before any of the request is read."""

    def __init__(self, security: Security) -> None:
        self._security = security

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if not handler_call_details.method.startswith(_PROBES):
            headers: dict[str, Any] = dict(handler_call_details.invocation_metadata)
            try:
                self._security.check_key(headers.get("authorization", ""))
            except UnauthenticatedError as error:
                Call("grpc", headers).record(error.status)
                return _refusal(UnauthenticatedError(str(error)))
        return await continuation(handler_call_details)


def _refusal(error: UnauthenticatedError) -> Handler:
    async def refuse(requests: object, context: Context) -> None:
        await abort(context, error)

    return grpc.stream_stream_rpc_method_handler(refuse)
