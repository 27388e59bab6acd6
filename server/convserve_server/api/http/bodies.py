"""Reading requests' bodies within the bounds, and writing JSON."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from aiohttp import BodyPartReader, http_exceptions, web

from convserve_proto import MAX_MESSAGE_BYTES
from convserve_server.api.uploads import LARGE_BYTES, Uploads
from convserve_server.errors import InvalidRequestError, TooLargeError

_CHUNK_BYTES = 2**18


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value),
        status=status,
        content_type="application/json",
        headers={"X-Content-Type-Options": "nosniff"},
    )


class Bodies:
    def __init__(self, cores: int) -> None:
        self._uploads = Uploads(cores)

    async def whole(self, request: web.Request) -> bytes:
        async with self._reading(request):
            return await _collect(request, request.content.readany)

    async def image(self, request: web.Request) -> bytes:
        """The body or, of a form, its one file."""
        if request.content_type != "multipart/form-data":
            return await self.whole(request)
        async with self._reading(request):
            form = await request.multipart()
            if isinstance(part := await form.next(), BodyPartReader) and part.filename is not None:
                data = await _collect(request, functools.partial(part.read_chunk, _CHUNK_BYTES))
                if await form.next() is None:  # To ignore a field like top_k would mislead.
                    return data
        raise InvalidRequestError(
            "The form must hold one file and nothing else, as from `curl -F image=@cat.jpg`. "
            "Options go in the URL, as in ?top_k=3."
        )

    @contextlib.asynccontextmanager
    async def _reading(self, request: web.Request) -> AsyncIterator[None]:
        size = request.content_length
        _check_size(size or 0)
        small = (
            size is not None and size < LARGE_BYTES and "Content-Encoding" not in request.headers
        )
        try:
            with contextlib.nullcontext() if small else await self._uploads.turn():
                yield
        except ConnectionError:
            raise asyncio.CancelledError from None
        except (
            web.RequestPayloadError,
            http_exceptions.HttpProcessingError,
            AssertionError,  # Among aiohttp's ways to refuse a form.
            ValueError,
        ) as error:
            raise InvalidRequestError(
                "The body does not match its Content-Type or Content-Encoding. Check those."
            ) from error


async def _collect(request: web.Request, read: Callable[[], Awaitable[bytes]]) -> bytes:
    chunks = []
    while chunk := await read():
        _check_size(request.content.total_bytes)
        chunks.append(chunk)
    return b"".join(chunks)


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise TooLargeError(
            f"The request is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB. Send less at once."
        )
