"""The server's life: take the port, load the models, serve until told to stop, and drain."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from convserve_models.cores import usable_cores
from convserve_proto import MAX_MESSAGE_BYTES, SERVICE_NAME
from convserve_proto.v1.classifier_pb2_grpc import add_ClassifierServicer_to_server
from convserve_server.admission import Admission
from convserve_server.batcher import Batcher
from convserve_server.decoder_pool import DecoderPool
from convserve_server.devices import Engines
from convserve_server.errors import ServeError
from convserve_server.grpc_api import Classifier
from convserve_server.repository import Repository, load_model
from convserve_server.service import Service
from convserve_server.sources import find_sources

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 20
_GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # Or a second server would silently take half of the calls.
]


@dataclass(frozen=True, kw_only=True)
class Settings:
    models: Sequence[str]
    host: str
    port: int
    device: str  # auto, cpu, cuda or cuda:N.
    precision: Literal["fp32", "fast"]
    cuda_fast_path: bool
    max_queue: int


def serve(settings: Settings) -> None:
    """Returns after SIGINT or SIGTERM. Raises ServeError or ModelError if it fails."""
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    server = grpc.aio.server(options=_GRPC_OPTIONS)
    address = _listen(server, settings.host, settings.port)
    cores = usable_cores()
    batcher, decoders = Batcher(cores), DecoderPool(limit=cores)
    service = Service(batcher, Admission(settings.max_queue))
    add_ClassifierServicer_to_server(Classifier(service, cores), server)
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection(
        [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    async def set_health(value: int) -> None:
        for name in ("", SERVICE_NAME):
            await status.set(name, value)

    async def load_and_serve() -> None:
        engines = Engines(
            settings.device, settings.precision, settings.cuda_fast_path, cores, decoders
        )
        sources = await find_sources(settings.models)
        models = [await asyncio.to_thread(load_model, source, engines) for source in sources]
        service.open(Repository(models))
        await set_health(health_pb2.HealthCheckResponse.SERVING)
        log.info("Ready on %s (cores: %d).", address, cores)
        raise ServeError(f"{await service.failure()} Restart the server.")

    await set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
    await server.start()
    serving = asyncio.create_task(load_and_serve())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        log.info("Stopping, once the calls in progress are answered.")
    finally:
        await status.enter_graceful_shutdown()
        await server.stop(_DRAIN_SECONDS)
        # gRPC's tasks for the last calls outlive `stop`, and print a traceback if cancelled.
        if stragglers := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(stragglers, timeout=1)
        await asyncio.to_thread(batcher.close)
        decoders.close()


def _listen(server: grpc.aio.Server, host: str, port: int) -> str:
    """Returns the address, in which a port of 0 has become the one that the system chose."""
    host = host.strip("[]")
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        socket.create_server((host, port), family=family).close()  # gRPC would not say why.
        return f"{shown}:{server.add_insecure_port(f'{shown}:{port}')}"
    except (OSError, RuntimeError, TypeError) as error:
        raise ServeError(
            f"Can't listen on {shown}:{port}: {error}. Choose another --port or --host."
        ) from error
