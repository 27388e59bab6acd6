"""Accepting HTTP connections, so that silent ones can't use up the process's descriptors."""

import asyncio
import contextlib
import itertools
import socket
from collections import OrderedDict

from aiohttp import web

from convserve_server.api import ports
from convserve_server.api.security import Security

_FIRST_REQUEST_SECONDS = 10
_RETRY_SECONDS = 0.05

_Open = OrderedDict["Connection", None]  # The least recently used first.


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, peer: socket.socket, others: _Open) -> None:
        loop = asyncio.get_running_loop()
        # aiohttp would inflate a body on the event loop, even after it was refused.
        super().__init__(server, loop=loop, access_log=None, auto_decompress=False)  # type: ignore[arg-type]
        self.busy, self._peer, self._others = False, peer, others
        self._timer = loop.call_later(_FIRST_REQUEST_SECONDS, self.hang_up)
        others[self] = None

    def __enter__(self) -> None:
        """For each request."""
        self.busy = True
        self._timer.cancel()
        if self in self._others:
            self._others.move_to_end(self)

    def __exit__(self, *exception: object) -> None:
        self.busy = False

    def hang_up(self) -> None:
        """This works during a TLS handshake too, when there is no transport yet."""
        self._forget()
        with contextlib.suppress(OSError):
            self._peer.shutdown(socket.SHUT_RDWR)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._forget()
        super().connection_lost(exc)

    async def attach(self, security: Security) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self, self._peer, ssl=security.http_tls
            )
        except OSError:  # A failed handshake.
            self._forget()
            self._peer.close()

    def _forget(self) -> None:
        self._timer.cancel()
        self._others.pop(self, None)


async def accept(listener: socket.socket, server: web.Server, security: Security) -> None:
    """Until it is canceled. At the limit, an old connection makes room, so probes still get in."""
    loop, connections, attaching = asyncio.get_running_loop(), _Open(), set[asyncio.Task[None]]()
    listener.setblocking(False)
    while True:
        try:
            peer, _ = await loop.sock_accept(listener)
        except OSError:
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        if len(connections) >= ports.max_connections():
            older = itertools.islice(connections, len(connections) // 2)
            next((each for each in older if not each.busy), next(iter(connections))).hang_up()
        attaching.add(
            task := asyncio.create_task(Connection(server, peer, connections).attach(security))
        )
        task.add_done_callback(attaching.discard)
