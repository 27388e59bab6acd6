"""Reading requests' bodies within the bounds, and writing JSON."""

import asyncio
import contextlib
import functools
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from aiohttp import BodyPartReader, http_exceptions, web

from convserve_proto import MAX_MESSAGE_BYTES
from convserve_server.errors import InvalidRequestError, StalledError, TooLargeError
from convserve_server.scheduling.memory import Upload
from convserve_server.scheduling.service import check_count

_CHUNK_BYTES = 2**18
_STALL_SECONDS = 30
_MISMATCH = "The body does not match its Content-Type or Content-Encoding. Check both headers."

_Collect = Callable[[Callable[[], Awaitable[bytes]]], Awaitable[bytes]]


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value),
        status=status,
        content_type="application/json",
        headers={"X-Content-Type-Options": "nosniff"},
    )


async def read_body(request: web.Request, upload: Upload) -> bytes:
    if (encoding := _encoding(request)) not in ("identity", "gzip", "deflate"):
        raise InvalidRequestError(
            f"The Content-Encoding {encoding[:40]!r} is not supported. Use gzip or deflate."
        )
    if request.content.is_eof():  # As it usually is, for a small one.
        body = request.content.read_nowait()
    else:
        async with _reading(request, upload) as collect:
            body = await collect(request.content.readany)
    if encoding != "identity":
        upload.size = MAX_MESSAGE_BYTES
        body = await asyncio.to_thread(_inflated, body, encoding)
    upload.arrived(len(body))
    return body


async def read_images(request: web.Request, upload: Upload) -> list[bytes]:
    """The files of a multipart form, or else the body itself."""
    if request.content_type != "multipart/form-data":
        return [await read_body(request, upload)]
    if _encoding(request) != "identity":
        raise InvalidRequestError("A form can't have a Content-Encoding. Send it uncompressed.")
    files: list[bytes] = []
    async with _reading(request, upload) as collect:
        form = await request.multipart()
        while isinstance(part := await form.next(), BodyPartReader) and part.filename is not None:
            check_count(len(files) + 1)
            files.append(await collect(functools.partial(part.read_chunk, _CHUNK_BYTES)))
    if part is not None or not files:  # To ignore a field like top_k would mislead.
        raise InvalidRequestError(
            "The form must contain only files, as from `curl -F image=@cat.jpg`. "
            "Options go in the URL, as in ?top_k=3."
        )
    return files


@contextlib.asynccontextmanager
async def _reading(request: web.Request, upload: Upload) -> AsyncIterator[_Collect]:
    """Yields a function that reads a part to its end."""

    async def collect(read: Callable[[], Awaitable[bytes]]) -> bytes:
        chunks = []
        while chunk := await read():
            stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
            upload.size = request.content.total_bytes
            _check_size(upload.size)
            chunks.append(chunk)
        return b"".join(chunks)

    _check_size(request.content_length or 0)
    try:
        async with asyncio.timeout(_STALL_SECONDS) as stall:
            yield collect
    except TimeoutError:
        raise StalledError(
            f"The upload stalled for {_STALL_SECONDS} s. Send the request again."
        ) from None
    except ConnectionError:
        raise asyncio.CancelledError from None
    except (
        web.RequestPayloadError,
        http_exceptions.HttpProcessingError,
        AssertionError,  # Among aiohttp's ways to refuse a form.
        ValueError,
    ) as error:
        raise InvalidRequestError(_MISMATCH) from error


def _encoding(request: web.Request) -> str:
    return request.headers.get("Content-Encoding", "identity").lower()


def _inflated(body: bytes, encoding: str) -> bytes:
    try:
        if encoding == "gzip":
            data = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_MESSAGE_BYTES + 1)
        else:  # Some clients leave out zlib's header, which starts with 0x78.
            window = zlib.MAX_WBITS if body.startswith(b"\x78") else -zlib.MAX_WBITS
            data = zlib.decompressobj(window).decompress(body, MAX_MESSAGE_BYTES + 1)
    except (EOFError, OSError, zlib.error) as error:
        raise InvalidRequestError(_MISMATCH) from error
    _check_size(len(data))
    return data


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise TooLargeError(
            f"The request is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB. Send fewer or "
            "smaller images."
        )
