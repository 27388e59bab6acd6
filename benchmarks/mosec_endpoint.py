"""Mosec's protocol, so that one load tester times every server."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from convserve.bench.endpoint import Failure, Reply, Send, reply_of


@dataclass(frozen=True)
class MosecEndpoint:
    """HTTP/1.1 on bare sockets: an HTTP library would take CPU from the rival."""

    port: int

    async def class_names(self, timeout: float) -> None:
        return None

    def encode(self, images: Sequence[bytes]) -> bytes:
        (image,) = images
        return b"POST /inference HTTP/1.1\r\nHost: peer\r\nContent-Length: %d\r\n\r\n%b" % (
            len(image),
            image,
        )

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

        async def send(request: bytes, timeout: float) -> list[Reply] | Failure:
            try:
                async with asyncio.timeout(timeout):
                    reader, writer = (
                        idle.pop()
                        if idle
                        else await asyncio.open_connection("127.0.0.1", self.port)
                    )
                    writer.write(request)
                    head = (await reader.readuntil(b"\r\n\r\n")).lower()
                    body = await reader.readexactly(
                        int(re.findall(rb"content-length: (\d+)", head)[0])
                    )
            except (OSError, EOFError) as error:
                return Failure("UNAVAILABLE", repr(error))
            idle.append((reader, writer))
            if not head.startswith(b"http/1.1 200"):
                return Failure("UNAVAILABLE", repr(body))
            classes, scores = json.loads(body)
            return [reply_of(classes, scores)]

        yield send
        for _, writer in idle:
            writer.close()
