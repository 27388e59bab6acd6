"""Triton's protocol, so that one load tester times every server."""

import contextlib
import struct
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import grpc
from tritonclient.grpc import service_pb2

from convserve.bench.endpoint import Failure, Reply, Send, reply_of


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
                classes, scores = (
                    struct.unpack("<5i", raw["classes"]),
                    struct.unpack("<5f", raw["scores"]),
                )
                return [reply_of(classes, scores)]

            yield send
