"""The HTTP port: probes, metrics, plain classification, the Open Inference Protocol, a page."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import cast

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from convserve_proto import MAX_MESSAGE_BYTES
from convserve_server.api import ports
from convserve_server.api.http.bodies import json_response
from convserve_server.api.http.connections import Connection, accept
from convserve_server.api.http.oip import oip_routes
from convserve_server.api.http.origins import Origins
from convserve_server.api.http.page import page
from convserve_server.api.http.plain import plain_routes
from convserve_server.api.security import Security
from convserve_server.errors import (
    RequestError,
    ServeError,
    TooLargeError,
    UnauthenticatedError,
    drop_frames,
)
from convserve_server.scheduling.service import Service
from convserve_server.settings import Settings
from convserve_server.telemetry.call import Call, request_id

log = logging.getLogger(__name__)

_LIVE, _READY = ("/healthz", "/v2/health/live"), ("/readyz", "/v2/health/ready")
_CODES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "DEADLINE_EXCEEDED": 408,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
}
_OPENAPI = Path(__file__).with_name("openapi.json").read_bytes()
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class HttpServer:
    def __init__(self, service: Service, security: Security, settings: Settings) -> None:
        self._service, self._security = service, security
        self._under_way, self._idle, self._stopping = 0, asyncio.Event(), False
        self._origins = Origins(settings)
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_MESSAGE_BYTES)
        app.add_routes(
            [
                web.get("/", page),
                web.get("/metrics", _metrics),
                web.get("/openapi.json", _openapi),
                *(web.get(path, self._probe) for path in _LIVE + _READY),
                *plain_routes(service),
                *oip_routes(service),
            ]
        )
        # A caller that hangs up cancels its handler, and so its work.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.2)

        host, port = settings.host, settings.http_port
        try:
            self._socket = ports.listen(
                host, settings.default_http_port if port is None else port, "--http-port"
            )
        except ServeError:
            if port is not None:
                raise
            log.warning(
                "Port %d is in use, so HTTP uses a free port. Set --http-port to choose one.",
                settings.default_http_port,
            )
            self._socket = ports.listen(host, 0, "--http-port")
        scheme = "https" if security.http_tls else "http"
        self.url = f"{scheme}://{ports.address(host, self._socket.getsockname()[1])}"

    async def start(self) -> None:
        await self._runner.setup()
        assert self._runner.server
        self._accepting = asyncio.create_task(
            accept(self._socket, self._runner.server, self._security)
        )

    async def stop(self, seconds: float) -> None:
        """aiohttp's own shutdown stops reading, which would strand a request that is half sent."""
        self._stopping = True
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._under_way:
                    self._idle.clear()
                    await self._idle.wait()
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._under_way += 1
        cors = self._origins.cors_headers(request.headers)
        try:
            with cast(Connection, request.protocol):
                if cors and request.method == "OPTIONS":  # A preflight, which has no key.
                    response: web.StreamResponse = web.Response(status=204)
                else:
                    self._check_caller(request)
                    response = await handler(request)
        except RequestError as error:
            code = 413 if isinstance(error, TooLargeError) else _CODES[error.status]
            response = json_response({"error": str(error)}, code)
            response.headers.update(_HEADERS.get(code, {}))
            drop_frames(error)
        except web.HTTPException as error:
            hint = "To classify, POST an image to /v1/models/NAME/classify"
            response = json_response({"error": f"{error.reason}. {hint}."}, error.status)
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._idle.set()
        response.headers.update(cors)
        if given := request_id(request.headers):
            response.headers["X-Request-ID"] = given
        if self._stopping:
            response.force_close()
        return response

    def _check_caller(self, request: web.Request) -> None:
        if request.path in _LIVE + _READY:
            return
        try:
            if self._security.needs_certificate and not request.get_extra_info("peercert"):
                raise UnauthenticatedError(
                    "This server needs a client certificate. Connect with one that it trusts."
                )
            if request.path != "/":  # The page asks for the key.
                self._security.check_key(request.headers.get("Authorization", ""))
            if not self._security.needs_key:
                self._origins.check(request.headers)
        except RequestError as error:
            Call("http", request.headers).record(error.status)
            raise

    async def _probe(self, request: web.Request) -> web.Response:
        healthy = not self._service.failure and (request.path in _LIVE or self._service.ready)
        return json_response(
            {"live" if request.path in _LIVE else "ready": healthy}, 200 if healthy else 503
        )


async def _metrics(request: web.Request) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=prometheus_client.generate_latest(), headers=headers)


async def _openapi(request: web.Request) -> web.Response:
    return web.Response(body=_OPENAPI, content_type="application/json")
