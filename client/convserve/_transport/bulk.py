"""The logic of `classify_many`, with no I/O, so that both clients share it."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator

from convserve._transport import wire
from convserve._transport.retry import Attempts, Replicas
from convserve.arguments import READ_AHEAD_BYTES
from convserve.errors import ConvserveError, InvalidImageError, UnavailableError
from convserve.images import ImageLike
from convserve.results import Result
from convserve_proto import MAX_IMAGES_PER_MESSAGE
from convserve_proto.v1 import classifier_pb2 as pb

# The window is how many images may be unanswered. It grows until they queue this long on the
# server: enough to keep a fast or distant server busy, without burying other callers of a slow one.
_TARGET_QUEUE_MS = 100
_MIN_WINDOW, _MAX_WINDOW = 4, MAX_IMAGES_PER_MESSAGE
_REQUEST_BYTES = 2**20  # Packing images saves calls, which only matters for small ones.

_Images = deque[tuple[pb.Image, int]]  # Each with its size.
NextRequest = Callable[[], pb.ClassifyBatchRequest | None]


class Bulk:
    """Images go in through `add`, and their outcomes come out of `ready` in the same order.

    An image is kept until it is answered, so that a new stream can take over from a broken one.
    """

    def __init__(
        self, query: pb.Query, return_exceptions: bool, replicas: Replicas, timeout: float | None
    ) -> None:
        self._query, self._return_exceptions = query, return_exceptions
        self._replicas, self.timeout = replicas, timeout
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
        self._ended = False
        self._source_error: Exception | None = None

    @property
    def has_room(self) -> bool:
        return (
            not self._ended and len(self._slots) < self._window and self._bytes < READ_AHEAD_BYTES
        )

    def unfinished(self) -> bool:
        """Raises what the images' iterator raised, once all that came before has been yielded."""
        if self._slots or not self._ended:
            return True
        if self._source_error:
            raise self._source_error
        return False

    def add(self, image: ImageLike) -> None:
        try:
            message = wire.to_message(image)
        except InvalidImageError as error:
            self._slots.append(error)
            return
        size = message.ByteSize()
        self._slots.append(size)
        self._bytes += size
        self._unanswered.append((message, size))
        self._unsent.append((message, size))

    def end(self, reason: Exception) -> None:
        """Takes the exception that stopped the images' iterator."""
        self._ended = True
        if not isinstance(reason, StopIteration | StopAsyncIteration):
            self._source_error = reason

    def new_stream(self) -> tuple[int, NextRequest]:
        """The replica to open it to, and its requests, which a second thread may fetch."""
        self._replica, self._unsent = self._replicas.pick(), self._unanswered.copy()
        return self._replica, functools.partial(self._next_request, self._unsent)

    @property
    def address(self) -> str:
        return self._replicas.route.addresses[self._replica]

    def pause_after(self, error: ConvserveError) -> float:
        """The seconds before the next stream. Raises the error if there is to be none.

        A server that has answered before is taken to be restarting, and gets the whole timeout.
        """
        patient = self._answered_before and self._replicas.retries
        self._attempts = self._attempts or Attempts(
            self._replicas, self.timeout, math.inf if patient else None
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
