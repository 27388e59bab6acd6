"""The server's lifecycle: open the ports, load the models, serve until told to stop, and drain."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import uvloop

from convserve_models.inference.batcher import Batcher
from convserve_models.inference.cores import usable_cores
from convserve_models.inference.devices import Devices
from convserve_server.api import ports
from convserve_server.api.grpc import GrpcServer
from convserve_server.api.http import HttpServer
from convserve_server.api.security import Security
from convserve_server.errors import ServeError
from convserve_server.repository import Repository
from convserve_server.repository.loader import Loader
from convserve_server.repository.places import find_places
from convserve_server.scheduling.service import Service
from convserve_server.settings import Settings
from convserve_server.telemetry import traces
from convserve_server.telemetry.call import Call

log = logging.getLogger(__name__)

T = TypeVar("T")

_WATCH_SECONDS = 0.5
_LAST_SECONDS = 0.5
_OBJECTS_PER_COLLECTION = 10_000  # With the default 700, it scans calls still in progress.


def serve(settings: Settings, devices: type[Devices] = Devices) -> None:
    """Returns after SIGINT or SIGTERM. Raises ServeError or ModelError if it fails."""

    async def run() -> None:
        chosen = settings.device, settings.precision, usable_cores(), settings.cuda_fast_path
        await _App(settings, devices(*chosen)).run()

    ports.allow_more_descriptors()
    Call.tracer = traces.Tracer() if traces.wanted() else None
    uvloop.run(run())


class _App:
    def __init__(self, settings: Settings, devices: Devices) -> None:
        self._settings, self._devices, self._cores = settings, devices, devices.cores
        self._batcher, self._stopping = Batcher(self._cores), threading.Event()
        self._loading = ThreadPoolExecutor(1, "loader")
        self._service, self._security = Service(self._batcher, settings), Security(settings)
        self._grpc = GrpcServer(self._service, self._security, settings, self._cores)
        self._http = HttpServer(self._service, self._security, settings)

    async def run(self) -> None:
        gc.freeze()  # The collector need not go through the libraries again and again.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        await self._grpc.start()
        await self._http.start()
        serving, loop = asyncio.create_task(self._load_and_serve()), asyncio.get_running_loop()
        rereading = asyncio.create_task(self._reread_credentials())
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, serving.cancel)
        loop.add_signal_handler(
            signal.SIGHUP, log.info, "Ignored SIGHUP. Changed files are reloaded automatically."
        )
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await serving
            log.info("Stopping after the calls in progress are answered.", extra={"event": "drain"})
            self._stopping.set()
            if self._service.ready:
                await self._set_ready(False)
                await asyncio.sleep(self._settings.drain_delay)  # For balancers to notice.
        finally:
            rereading.cancel()
            finished = await self._drain()
        admitted = self._service.admission.admitted
        log.info("Stopped. Images admitted: %d.", admitted, extra={"admitted": admitted})
        if not finished:  # Python would wait for those threads, or crash under them.
            os._exit(0)

    async def _load_and_serve(self) -> None:
        places = await self._in_loader(lambda: find_places(self._settings.models, self._stopping))
        loader, announced = Loader(places, self._devices, self._stopping), False
        repository: Repository | None = await self._in_loader(loader.load_all)
        while not (failure := self._service.failure):
            if repository:
                self._service.open(repository)
                await self._set_ready(bool(repository.models))
                if not repository.models:
                    log.warning("The watched folders contain no model, so the server is not ready.")
                elif not announced:
                    announced = True
                    self._announce()
            await asyncio.sleep(_WATCH_SECONDS)
            repository = await self._in_loader(loader.refresh)
        raise ServeError(f"{failure} Restart the server.")

    def _announce(self) -> None:
        facts = {"grpc": self._grpc.address, "cores": self._cores, "http": self._http.url}
        log.info(
            "Ready on %(grpc)s (cores: %(cores)d), and on %(http)s",
            facts,
            extra={"event": "ready", "max_memory": self._service.memory.bound, **facts},
        )

    async def _reread_credentials(self) -> None:
        """It runs apart from the loader, so that a key can be revoked while one is loading."""
        while self._settings.api_key_file or self._settings.tls_cert:
            await asyncio.sleep(_WATCH_SECONDS)
            await asyncio.to_thread(self._security.refresh)

    def _in_loader(self, step: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._loading, step)

    async def _set_ready(self, ready: bool) -> None:
        self._service.ready = ready
        await self._grpc.set_ready(ready)

    async def _drain(self) -> bool:
        """Whether all threads have finished. A load or a decode can't be interrupted."""
        self._stopping.set()
        await self._set_ready(False)
        seconds = 1 if self._service.failure else self._settings.drain_timeout
        await asyncio.gather(self._grpc.stop(seconds), self._http.stop(seconds))
        # gRPC's tasks for the last calls outlive `stop`, and print a traceback if canceled.
        if stragglers := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(stragglers, timeout=_LAST_SECONDS)
        workers = asyncio.create_task(asyncio.to_thread(self._batcher.close, _LAST_SECONDS))
        loaded, _ = await asyncio.wait([self._in_loader(lambda: None)], timeout=_LAST_SECONDS)
        finished = await workers and bool(loaded)
        self._devices.close()
        if Call.tracer:
            Call.tracer.flush()
        return finished
