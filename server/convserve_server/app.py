"""The server's life: take the ports, load the models, serve until told to stop, and drain."""

import asyncio
import contextlib
import gc
import logging
import signal
import threading

import uvloop

from convserve_models.inference.batcher import Batcher
from convserve_models.inference.cores import usable_cores
from convserve_models.inference.devices import Devices
from convserve_server.api.grpc import GrpcServer
from convserve_server.api.http import HttpServer
from convserve_server.api.security import Security
from convserve_server.errors import ServeError
from convserve_server.repository.loader import Loader
from convserve_server.repository.places import find_places
from convserve_server.scheduling.admission import Admission
from convserve_server.scheduling.service import Service
from convserve_server.settings import Settings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5


def serve(settings: Settings, devices: type[Devices] = Devices) -> None:
    """Returns after SIGINT or SIGTERM. Raises ServeError or ModelError if it fails."""

    async def run() -> None:
        await _App(settings, devices(settings.device, settings.precision, usable_cores())).run()

    uvloop.run(run())


class _App:
    def __init__(self, settings: Settings, devices: Devices) -> None:
        self._settings, self._devices, self._cores = settings, devices, devices.cores
        self._batcher, self._stopping = Batcher(self._cores), threading.Event()
        self._admission = Admission(settings.max_queue)
        self._service = Service(self._batcher, self._admission, settings)
        security = Security(settings)
        self._grpc = GrpcServer(self._service, security, settings, self._cores)
        self._http = HttpServer(self._service, security, settings, self._cores)

    async def run(self) -> None:
        gc.freeze()  # The collector need not go through the libraries again and again.
        await self._grpc.start()
        await self._http.start()
        serving = asyncio.create_task(self._load_and_serve())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await serving
            log.info("Stopping, once the calls in progress are answered.", extra={"event": "drain"})
            if self._service.ready:
                await self._set_ready(False)
                await asyncio.sleep(self._settings.drain_delay)  # For balancers to notice.
        finally:
            await self._drain()
        admitted = self._admission.admitted
        log.info("Stopped. Images admitted: %d.", admitted, extra={"admitted": admitted})

    async def _load_and_serve(self) -> None:
        settings = self._settings
        places = await asyncio.to_thread(find_places, settings.models, self._stopping)
        loader = Loader(places, self._devices)
        self._service.open(await asyncio.to_thread(loader.load_all))
        await self._set_ready(True)
        facts = {"grpc": self._grpc.address, "cores": self._cores, "http": self._http.url}
        log.info(
            "Ready on %(grpc)s (cores: %(cores)d), and on %(http)s",
            facts,
            extra={"event": "ready", **facts},
        )
        while not (failure := self._service.failure):
            await asyncio.sleep(_WATCH_SECONDS)
            if repository := await asyncio.to_thread(loader.refresh):
                self._service.open(repository)
        raise ServeError(f"{failure} Restart the server.")

    async def _set_ready(self, ready: bool) -> None:
        self._service.ready = ready
        await self._grpc.set_ready(ready)

    async def _drain(self) -> None:
        self._stopping.set()
        await self._set_ready(False)
        seconds = 1 if self._service.failure else self._settings.drain_timeout
        await asyncio.gather(self._grpc.stop(seconds), self._http.stop(seconds))
        # gRPC's tasks for the last calls outlive `stop`, and print a traceback if cancelled.
        if stragglers := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(stragglers, timeout=1)
        if not self._service.failure:
            await asyncio.to_thread(self._batcher.close)
        self._devices.close()
