"""Reading the images of `classify_many`, without holding up answers while the next is awaited."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Sized
from typing import NamedTuple

from convserve.errors import InvalidImageError
from convserve.images import ImageLike, size_of, to_source
from convserve_proto import ImageSource

# A generator that is making its next image gets this long to be free for its owner again.
_LEAVING_SECONDS = 0.1


class Fed(NamedTuple):
    """What a feed posts for each image, and once more at the end."""

    image: ImageSource | InvalidImageError | None  # None is the end.
    pauses: bool  # The feed reads no more until it is asked again.
    error: Exception | None = None  # What ended the iterable, if it was not exhausted.


class _Allowance:
    def __init__(self, images: int, size: int) -> None:
        self._images, self._size = images, size

    def spend_on(self, image: ImageLike) -> Fed:
        try:
            source = to_source(image)
        except InvalidImageError as error:
            return Fed(error, pauses=True)
        self._images, self._size = self._images - 1, self._size - size_of(source)
        return Fed(source, pauses=min(self._images, self._size) <= 0)


class Feed:
    """A collection is read by whoever asks. Anything else may block, and is read by a thread."""

    def __init__(
        self, images: Iterable[ImageLike], post: Callable[[Fed], object], may_block: bool = True
    ) -> None:
        """`may_block` says whether `ask` may read a file itself."""
        self._images, self._post, self._closed = iter(images), post, False
        self._inline = may_block and isinstance(images, Sized)
        self._allowances = queue.SimpleQueue[_Allowance | None]()
        self._thread: threading.Thread | None = None

    def ask(self, images: int, size: int) -> None:
        """For up to that many images or bytes. Ask again only once it pauses."""
        if self._inline:
            self._post(self._read(_Allowance(1, size)))
            return
        if not self._thread:
            run = contextvars.copy_context().run
            self._thread = threading.Thread(None, run, "convserve-feed", [self._work], daemon=True)
            self._thread.start()
        self._allowances.put(_Allowance(images, size))

    def close(self, wait: bool = True) -> None:
        self._closed = True
        self._allowances.put(None)
        if wait and self._thread and self._thread is not threading.current_thread():
            self._thread.join(_LEAVING_SECONDS)

    def _work(self) -> None:
        while allowance := self._allowances.get():
            while not self._closed:
                fed = self._read(allowance)
                if not self._closed:
                    self._post(fed)
                if fed.pauses:
                    break

    def _read(self, allowance: _Allowance) -> Fed:
        try:
            return allowance.spend_on(next(self._images))
        except Exception as reason:
            return _ended(reason)


class AsyncFeed:
    """A Feed for an async iterable, which a task reads."""

    def __init__(self, images: AsyncIterable[ImageLike], post: Callable[[Fed], object]) -> None:
        self._images, self._post = aiter(images), post
        self._task: asyncio.Task[None] | None = None

    def ask(self, images: int, size: int) -> None:
        self._task = asyncio.create_task(self._read(_Allowance(images, size)))

    def close(self, wait: bool = False) -> None:
        if self._task:
            self._task.cancel()

    async def _read(self, allowance: _Allowance) -> None:
        while True:
            try:
                image = await anext(self._images)
                quick = isinstance(image, bytes)  # Reading a file would hold up the loop.
                fed = (
                    allowance.spend_on(image)
                    if quick
                    else await asyncio.to_thread(allowance.spend_on, image)
                )
            except Exception as reason:
                fed = _ended(reason)
            self._post(fed)
            if fed.pauses:
                return


def _ended(reason: Exception) -> Fed:
    exhausted = isinstance(reason, StopIteration | StopAsyncIteration)
    return Fed(None, pauses=True, error=None if exhausted else reason)
