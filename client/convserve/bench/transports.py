"""gRPC and HTTP calls to a route's addresses in turn, without retries, which would hide errors."""

import asyncio
import contextlib
import io
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import grpc

from convserve._transport.route import Route
from convserve.bench.endpoint import Failure
from convserve.errors import ConvserveError
from convserve_proto import OIP_HEADER_LENGTH

_HTTP_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    404: "NOT_FOUND",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
}

GrpcCall = Callable[[bytes, float], Awaitable[bytes | Failure]]
# Takes a body (None for a GET), a timeout and headers. Returns the JSON, and any bytes after it.
HttpCall = Callable[
    [bytes | None, float, Mapping[str, str]], Awaitable[tuple[bytes, bytes] | Failure]
]


@contextlib.asynccontextmanager
async def grpc_method(route: Route, method: str) -> AsyncIterator[GrpcCall]:
    channels = route.channels(grpc.aio, ("grpc.enable_retries", 0))
    methods = itertools.cycle([channel.unary_unary(method) for channel in channels])

    async def call(request: bytes, timeout: float) -> bytes | Failure:
        try:
            reply: bytes = await next(methods)(request, timeout=timeout, metadata=route.headers)
        except grpc.aio.AioRpcError as error:
            return Failure(error.code().name, error.details() or "")
        return reply

    try:
        yield call
    finally:
        await asyncio.gather(*(channel.close() for channel in channels))


@contextlib.asynccontextmanager
async def http_path(route: Route, path: str) -> AsyncIterator[HttpCall]:
    try:
        import aiohttp
    except ImportError:
        raise ConvserveError("Testing over HTTP needs aiohttp: pip install aiohttp") from None
    scheme = "https" if route.tls else "http"
    urls = itertools.cycle([f"{scheme}://{address}{path}" for address in route.addresses])
    connector = aiohttp.TCPConnector(limit=0, ssl=route.tls.context() if route.tls else True)

    async def call(
        body: bytes | None, timeout: float, headers: Mapping[str, str]
    ) -> tuple[bytes, bytes] | Failure:
        method, data = ("GET", None) if body is None else ("POST", io.BytesIO(body))
        try:
            async with (
                asyncio.timeout(timeout),
                session.request(
                    method, next(urls), data=data, headers=headers, allow_redirects=False
                ) as response,
            ):
                reply = await response.read()
        except TimeoutError:
            return Failure("DEADLINE_EXCEEDED", "The server did not answer in time.")
        except aiohttp.ClientError as error:
            return Failure("UNAVAILABLE", f"{error}. Is that the server's HTTP port?")
        if response.status != 200:
            status = _HTTP_STATUSES.get(response.status, "UNKNOWN")
            return Failure(status, reply[:500].decode(errors="replace"))
        length = int(response.headers.get(OIP_HEADER_LENGTH, len(reply)))
        return reply[:length], reply[length:]

    async with aiohttp.ClientSession(
        connector=connector, headers=route.headers, timeout=aiohttp.ClientTimeout()
    ) as session:
        yield call
