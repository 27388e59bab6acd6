"""Reads the images for `classify_many`, so that waiting for an image never delays a result."""

import asyncio
import contextvars
import queue
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Sized
from typing import NamedTuple, TypeVar

from convserve.errors import InvalidImageError
from convserve.images import ImageLike, size_of, to_source
from convserve_proto import ImageSource

T = TypeVar("T")

_READ_AHEAD_BYTES = 128 * 2**20
# How long `close` waits for the feed's thread to leave the caller's generator, which can't be used
# again while it is running.
_CLOSE_SECONDS = 0.1


class Fed(NamedTuple):
    """What a feed posts for each image, and once more at the end."""

    image: ImageSource | InvalidImageError | None  # None marks the end.
    pauses: bool  # Whether the feed stops reading until it is asked again.
    error: Exception | None = None  # The exception that ended the iterable, if any.


class ReadAhead:
    """Limits the images, and their bytes, that have been read but whose result is not yet out."""

    def __init__(self, window: int) -> None:
        self.window = window  # The limit on the number of images.
        self._sizes = deque[int]()
        self._bytes = 0
        self._reading = False
        self._end: Fed | None = None

    def ask(self, feed: "Feed | AsyncFeed") -> None:
        """Asks the feed for as many images as there is room for."""
        if self._reading or self._end:
            return
        images = self.window - len(self._sizes)
        size = _READ_AHEAD_BYTES - self._bytes
        if images > 0 and size > 0:
            self._reading = True
            feed.ask(images, size)

    def add(self, fed: Fed) -> None:
        self._reading = not fed.pauses
        if fed.image is None:
            self._end = fed
            return
        size = 0 if isinstance(fed.image, InvalidImageError) else size_of(fed.image)
        self._sizes.append(size)
        self._bytes += size

    def release_oldest(self) -> None:
        self._bytes -= self._sizes.popleft()

    def unfinished(self) -> bool:
        """Raises the iterable's own exception, once every image before it has been released."""
        if self._sizes or not self._end:
            return True
        if self._end.error:
            raise self._end.error
        return False


class _Allowance:
    """How many more images, and bytes, a feed may read before it pauses."""

    def __init__(self, images: int, size: int) -> None:
        self._images, self._size = images, size

    def spend_on(self, image: ImageLike) -> Fed:
        try:
            source = to_source(image)
        except InvalidImageError as error:
            return Fed(error, pauses=True)
        self._images -= 1
        self._size -= size_of(source)
        return Fed(source, pauses=min(self._images, self._size) <= 0)


class Feed:
    """Reads a collection in the caller's thread, and an iterator, which may block, in its own."""

    def __init__(
        self, images: Iterable[ImageLike], post: Callable[[Fed], object], may_block: bool = True
    ) -> None:
        """Pass `may_block=False` on an event loop, so that neither `ask` nor `close` waits."""
        self._images = iter(images)
        self._post = post
        self._may_block = may_block
        self._closed = False
        self._inline = may_block and isinstance(images, Sized)
        self._allowances = queue.SimpleQueue[_Allowance | None]()
        self._thread: threading.Thread | None = None

    def ask(self, images: int, size: int) -> None:
        """Reads up to that many images or bytes. Call it again only after the feed has paused."""
        if self._inline:
            self._post(self._read(_Allowance(1, size)))
            return
        if not self._thread:
            run = contextvars.copy_context().run
            self._thread = threading.Thread(
                target=run, args=[self._work], name="convserve-feed", daemon=True
            )
            self._thread.start()
        self._allowances.put(_Allowance(images, size))

    def close(self) -> None:
        self._closed = True
        self._allowances.put(None)
        if self._may_block and self._thread and self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_SECONDS)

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
    """The equivalent of Feed for an async iterable, which it reads in a task."""

    def __init__(self, images: AsyncIterable[ImageLike], post: Callable[[Fed], object]) -> None:
        self._images, self._post = aiter(images), post
        self._task: asyncio.Task[None] | None = None

    def ask(self, images: int, size: int) -> None:
        self._task = asyncio.create_task(self._read(_Allowance(images, size)))

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _read(self, allowance: _Allowance) -> None:
        while True:
            try:
                fed = await without_blocking(allowance.spend_on, await anext(self._images))
            except Exception as reason:
                fed = _ended(reason)
            self._post(fed)
            if fed.pauses:
                return


async def without_blocking(convert: Callable[[ImageLike], T], image: ImageLike) -> T:
    """Uses a thread unless the image is bytes, since reading or decoding would block the loop."""
    return convert(image) if isinstance(image, bytes) else await asyncio.to_thread(convert, image)


def _ended(reason: Exception) -> Fed:
    exhausted = isinstance(reason, StopIteration | StopAsyncIteration)
    return Fed(None, pauses=True, error=None if exhausted else reason)
