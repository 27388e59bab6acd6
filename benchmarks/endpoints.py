"""The rivals' protocols, so that one load tester times every server."""

import asyncio
import contextlib
import json
import re
import struct
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import grpc
from tritonclient.grpc import service_pb2

from convserve.bench.endpoint import Failure, Reply, Send


@dataclass(frozen=True)
class MosecEndpoint:
    """HTTP/1.1 on bare sockets: an HTTP library would take CPU from the rival."""

    port: int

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
            return [Reply(classes[0], scores[0])]

        yield send
        for _, writer in idle:
            writer.close()


@dataclass(frozen=True)
class TritonEndpoint:
    port: int

    def encode(self, images: Sequence[bytes]) -> bytes:
        (image,) = images
        return service_pb2.ModelInferRequest(
            model_name="classifier",
            inputs=[{"name": "image", "datatype": "BYTES", "shape": [1, 1]}],
            raw_input_contents=[len(image).to_bytes(4, "little") + image],
        ).SerializeToString()

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{self.port}", options) as channel:
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

            async def send(request: bytes, timeout: float) -> list[Reply] | Failure:
                try:
                    reply = service_pb2.ModelInferResponse.FromString(
                        await infer(request, timeout=timeout)
                    )
                except grpc.aio.AioRpcError as error:
                    return Failure(error.code().name, error.details() or "")
                raw = dict(
                    zip((o.name for o in reply.outputs), reply.raw_output_contents, strict=True)
                )
                return [Reply(*struct.unpack("<if", raw["classes"][:4] + raw["scores"][:4]))]

            yield send
