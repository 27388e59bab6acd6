"""Helper processes that decode, for models so quick that threads would queue for the GIL.

Run as a module, this is one such helper. It ends when its parent closes its socket or dies.
"""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Sequence

import msgspec
import numpy as np

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging.batch import PUT_OFF, Decoded, Failures, decode_batch
from convserve_models.imaging.budget import large_pictures_only_if
from convserve_proto import ImageSource

log = logging.getLogger(__name__)

_HEAVY_BYTES = 2**20
_Request = tuple[list[ImageSource], Preprocessing]


class DecoderPool:
    """Starts helpers only as load calls for them, and replaces any that die."""

    def __init__(self, limit: int) -> None:
        self._vacancies = threading.Semaphore(limit)
        self._idle: list[_Helper] = []

    def decode(
        self, images: Sequence[ImageSource], recipe: Preprocessing, alone: bool = False
    ) -> Decoded:
        """Never waits for a helper: if none is free, the calling thread does the work."""
        # With nobody else after the GIL, or with long steps that release it, a helper is a detour.
        heavy = any(isinstance(image, bytes) and len(image) > _HEAVY_BYTES for image in images)
        if heavy or (alone and len(images) == 1):
            return decode_batch(images, recipe)
        try:
            helper = self._idle.pop()
        except IndexError:
            if self._vacancies.acquire(blocking=False):
                threading.Thread(target=lambda: self._idle.append(_Helper()), daemon=True).start()
            return decode_batch(images, recipe)
        try:
            return helper.decode(images, recipe)
        except ConnectionError:
            log.warning("A decoding process died. Its images are being tried one at a time.")
            return helper.restart_and_decode_singly(images, recipe)
        finally:
            self._idle.append(helper)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


IN_THREAD = DecoderPool(limit=0)


class _Helper:
    """Ready once constructed."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that Ctrl-C leaves it to help with the last calls.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                start_new_session=True,
            )
        _receive(self._socket)

    def decode(self, images: Sequence[ImageSource], recipe: Preprocessing) -> Decoded:
        _send(self._socket, msgspec.msgpack.encode((images, recipe)))
        if not (reply := _receive(self._socket)):
            return decode_batch(images, recipe)
        failures, pixels = msgspec.msgpack.decode(reply, type=tuple[Failures, memoryview])
        return Decoded(np.frombuffer(pixels, np.uint8).reshape(-1, *recipe.shape), failures)

    def restart_and_decode_singly(
        self, images: Sequence[ImageSource], recipe: Preprocessing
    ) -> Decoded:
        """So that an image which crashes a decoder fails alone."""
        rows, failures = [np.empty((0, *recipe.shape), np.uint8)], Failures()
        self._restart()
        for number, image in enumerate(images):
            try:
                pixels, failed = self.decode([image], recipe)
            except ConnectionError:
                failures[number] = None
                self._restart()
            else:
                rows.append(pixels)
                if failed:
                    failures[number] = failed[0]
        return Decoded(np.concatenate(rows), failures)

    def _restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


def _send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(8) + message)


def _receive(connection: socket.socket) -> bytes:
    return _exactly(connection, int.from_bytes(_exactly(connection, 8)))


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:  # One call does it, without the GIL, unless a signal interrupts.
        if not (part := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionError("A decoder's socket was closed.")
        data += part
    return data


def _help(connection: socket.socket) -> None:
    _send(connection, b"")
    while True:
        images, recipe = msgspec.msgpack.decode(_receive(connection), type=_Request)
        with large_pictures_only_if(lambda: False):
            pixels, failures = decode_batch(images, recipe)
        if PUT_OFF in failures.values():  # They are left to the parent, which has the budget.
            _send(connection, b"")
        else:
            _send(connection, msgspec.msgpack.encode((failures, pixels.tobytes())))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="PIL")
    with contextlib.suppress(ConnectionError):
        _help(socket.socket(fileno=sys.stdin.fileno()))
