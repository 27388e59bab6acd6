"""The logic of `classify_many`, with no I/O, so that both clients share it."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from convserve._transport import wire
from convserve._transport.retry import Attempts, Replicas
from convserve.arguments import READ_AHEAD_BYTES
from convserve.errors import ConvserveError, InvalidImageError, UnavailableError
from convserve.feed import AsyncFeed, Fed, Feed
from convserve.images import size_of
from convserve.results import Result
from convserve_proto import MAX_IMAGES_PER_MESSAGE
from convserve_proto.v1 import classifier_pb2 as pb

# The window is how many images may be unanswered. It grows until they queue this long on the
# server: enough to keep a fast or distant server busy, without burying other callers of a slow one.
_TARGET_QUEUE_MS = 100
_MIN_WINDOW, _MAX_WINDOW = 4, MAX_IMAGES_PER_MESSAGE
_REQUEST_BYTES = 2**20  # Packing images saves calls, which only matters for small ones.

_Images = deque[tuple[pb.Image, int]]  # Each with its size.
Event = Fed | pb.ClassifyBatchResponse | ConvserveError  # The last is what broke a stream.
NextRequest = Callable[[], pb.ClassifyBatchRequest | None]


class Bulk:
    """Images go in through `add`, and their outcomes come out of `ready` in the same order.

    An image is kept until it is answered, so that a new stream can take over from a broken one.
    """

    def __init__(
        self, query: pb.Query, return_exceptions: bool, replicas: Replicas, timeout: float | None
    ) -> None:
        self._query, self._return_exceptions = query, return_exceptions
        self._replicas, self._timeout = replicas, timeout
        self._replica = 0
        self._attempts: Attempts | None = None  # Since the last response.
        self._answered_before = False
        self._window = _MIN_WINDOW
        # For each image not yet yielded: its size if it goes to the server, or else its error.
        self._slots: deque[int | InvalidImageError] = deque()
        self._bytes = 0
        self._unanswered: _Images = deque()
        self._unsent: _Images = deque()  # Those of them that the current stream has yet to take.
        self._answers: deque[Result | ConvserveError] = deque()
        self._ended = self._feeding = False
        self._waiting_since = 0.0
        self._source_error: Exception | None = None

    def ask(self, feed: Feed | AsyncFeed) -> None:
        """Lets the feed read as far ahead as there is room for."""
        room = self._window - len(self._slots), READ_AHEAD_BYTES - self._bytes
        if not (self._ended or self._feeding) and min(room) > 0:
            self._feeding = True
            feed.ask(*room)

    @property
    def awaits_answers(self) -> bool:
        return bool(self._unanswered)

    @property
    def patience(self) -> float | None:
        """How long to wait for the next event. The wait for an image has no limit."""
        if self._timeout is None or not self._unanswered:
            return None
        return max(self._waiting_since + self._timeout - time.monotonic(), 0)

    def unfinished(self) -> bool:
        """Raises what the images' iterator raised, once all that came before has been yielded."""
        if self._slots or not self._ended:
            return True
        if self._source_error:
            raise self._source_error
        return False

    def add(self, fed: Fed) -> None:
        self._feeding = not fed.pauses
        if fed.image is None:
            self._ended, self._source_error = True, fed.error
        elif isinstance(fed.image, InvalidImageError):
            self._slots.append(fed.image)
        else:
            if not self._unanswered:
                self._waiting_since = time.monotonic()
            sized = wire.message_of(fed.image), size_of(fed.image)
            self._slots.append(sized[1])
            self._bytes += sized[1]
            self._unanswered.append(sized)
            self._unsent.append(sized)

    def new_stream(self) -> tuple[int, NextRequest]:
        """The replica to open it to, and its requests, which a second thread may fetch."""
        self._waiting_since = time.monotonic()
        self._replica, self._unsent = self._replicas.pick(), self._unanswered.copy()
        return self._replica, functools.partial(self._next_request, self._unsent)

    @property
    def address(self) -> str:
        return self._replicas.route.addresses[self._replica]

    def pause_after(self, error: ConvserveError) -> float:
        """The seconds before the next stream. Raises the error if there is to be none.

        A server that has answered before is taken to be restarting, and gets the whole timeout.
        """
        if not self._unanswered:  # The stream was idle, and the next image opens another.
            return 0
        patient = self._answered_before and self._replicas.retries
        self._attempts = self._attempts or Attempts(
            self._replicas, self._timeout, math.inf if patient else None
        )
        self._attempts.failed(self._replica, error)
        return self._attempts.pause

    def _next_request(self, unsent: _Images) -> pb.ClassifyBatchRequest | None:
        """Packs what is waiting, but only part of the window, so that requests overlap."""
        images: list[pb.Image] = []
        total = 0
        while unsent and len(images) < self._window // 4:
            total += unsent[0][1]
            if images and total > _REQUEST_BYTES:
                break
            images.append(unsent.popleft()[0])
        return pb.ClassifyBatchRequest(query=self._query, images=images) if images else None

    def receive(self, response: pb.ClassifyBatchResponse) -> None:
        self._attempts, self._answered_before = None, True
        self._waiting_since = time.monotonic()
        for outcome in response.outcomes:
            self._unanswered.popleft()
            if outcome.HasField("error"):
                self._answers.append(wire.error_of(outcome.error.code, outcome.error.message))
                continue
            result = wire.result_of(outcome.classification)
            self._answers.append(result)
            step = 1 if result.timing.queue_ms < _TARGET_QUEUE_MS else -1
            self._window = min(max(self._window + step, _MIN_WINDOW), _MAX_WINDOW)

    def ready(self) -> Iterator[Result | ConvserveError]:
        while self._slots and (self._answers or not isinstance(self._slots[0], int)):
            outcome: int | Result | ConvserveError = self._slots.popleft()
            if isinstance(outcome, int):
                self._bytes -= outcome
                outcome = self._answers.popleft()
            if isinstance(outcome, ConvserveError) and not self._return_exceptions:
                raise outcome
            yield outcome


def stream_ended(target: str) -> ConvserveError:
    return UnavailableError(f"{target} ended the stream with images unanswered.")
