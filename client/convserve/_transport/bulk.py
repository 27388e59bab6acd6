"""The logic of `classify_many`. It does no I/O, so both clients can share it."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from convserve._transport import wire
from convserve._transport.retry import Attempts, Replicas
from convserve.errors import ConvserveError, InvalidImageError, UnavailableError
from convserve.feed import Fed, ReadAhead
from convserve.images import size_of
from convserve.results import Result
from convserve_proto import MAX_IMAGES_PER_MESSAGE
from convserve_proto.v1 import classifier_pb2 as pb

# The window is the number of images that may be in flight. It grows until they wait this long in
# the server's queue, which keeps a fast or distant server busy without swamping a slow one.
_TARGET_QUEUE_MS = 100
_MIN_WINDOW, _MAX_WINDOW = 4, MAX_IMAGES_PER_MESSAGE
_REQUEST_BYTES = 2**20  # Packing several images into a request only pays off for small ones.

_Images = deque[tuple[pb.Image, int]]  # Each image with its size in bytes.
Event = Fed | pb.ClassifyBatchResponse | ConvserveError  # An error means that the stream broke.
NextRequest = Callable[[], pb.ClassifyBatchRequest | None]


class Bulk:
    """Images go in through `add`, and their outcomes come out of `ready` in the same order.

    An image is kept until it is answered, so that a new stream can take over from a broken one.
    """

    def __init__(
        self, query: pb.Query, return_exceptions: bool, replicas: Replicas, timeout: float | None
    ) -> None:
        self.read_ahead = ReadAhead(_MIN_WINDOW)
        self._query = query
        self._return_exceptions = return_exceptions
        self._replicas = replicas
        self._timeout = timeout
        self._replica = 0
        self._attempts: Attempts | None = None  # The failed attempts since the last response.
        self._answered_before = False
        # For each image not yet yielded: its error if it could not be read, and otherwise None.
        self._read_errors: deque[InvalidImageError | None] = deque()
        self._unanswered: _Images = deque()
        self._unsent: _Images = deque()  # The unanswered images that this stream has not sent.
        self._answers: deque[Result | ConvserveError] = deque()
        self._waiting_since = 0.0

    @property
    def awaits_answers(self) -> bool:
        return bool(self._unanswered)

    @property
    def time_left(self) -> float | None:
        """How long to wait for the next event. There is no limit while no answer is due."""
        if self._timeout is None or not self._unanswered:
            return None
        return max(self._waiting_since + self._timeout - time.monotonic(), 0)

    def add(self, fed: Fed) -> None:
        self.read_ahead.add(fed)
        if isinstance(fed.image, InvalidImageError):
            self._read_errors.append(fed.image)
        elif fed.image is not None:
            if not self._unanswered:
                self._waiting_since = time.monotonic()
            sized = wire.message_of(fed.image), size_of(fed.image)
            self._read_errors.append(None)
            self._unanswered.append(sized)
            self._unsent.append(sized)

    def new_stream(self) -> tuple[int, NextRequest]:
        """Returns the replica to call, and a source of requests that another thread may use."""
        self._waiting_since = time.monotonic()
        self._replica = self._replicas.pick()
        self._unsent = self._unanswered.copy()
        return self._replica, functools.partial(self._next_request, self._unsent)

    @property
    def address(self) -> str:
        return self._replicas.route.addresses[self._replica]

    def pause_after(self, error: ConvserveError) -> float:
        """Returns the seconds to wait before opening another stream, or raises the error.

        A server that has answered before is assumed to be restarting, and gets the whole timeout.
        """
        if not self._unanswered:  # The stream was idle, and the next image opens another.
            return 0
        restarting = self._answered_before and self._replicas.retries
        self._attempts = self._attempts or Attempts(
            self._replicas, self._timeout, math.inf if restarting else None
        )
        self._attempts.failed(self._replica, error)
        return self._attempts.pause

    def _next_request(self, unsent: _Images) -> pb.ClassifyBatchRequest | None:
        """Packs the unsent images, up to a quarter of the window so that requests overlap."""
        images: list[pb.Image] = []
        total = 0
        while unsent and len(images) < self.read_ahead.window // 4:
            total += unsent[0][1]
            if images and total > _REQUEST_BYTES:
                break
            images.append(unsent.popleft()[0])
        return pb.ClassifyBatchRequest(query=self._query, images=images) if images else None

    def receive(self, response: pb.ClassifyBatchResponse) -> None:
        self._attempts = None
        self._answered_before = True
        self._waiting_since = time.monotonic()
        for outcome in response.outcomes:
            self._unanswered.popleft()
            if outcome.HasField("error"):
                self._answers.append(wire.error_of(outcome.error.code, outcome.error.message))
                continue
            result = wire.result_of(outcome.classification)
            self._answers.append(result)
            step = 1 if result.timing.queue_ms < _TARGET_QUEUE_MS else -1
            window = self.read_ahead.window + step
            self.read_ahead.window = min(max(window, _MIN_WINDOW), _MAX_WINDOW)

    def ready(self) -> Iterator[Result | ConvserveError]:
        while self._read_errors and (self._read_errors[0] or self._answers):
            outcome = self._read_errors.popleft() or self._answers.popleft()
            self.read_ahead.release_oldest()
            if isinstance(outcome, ConvserveError) and not self._return_exceptions:
                raise outcome
            yield outcome


def stream_ended(target: str) -> ConvserveError:
    return UnavailableError(f"{target} closed the stream before it had answered every image.")
