"""The server's errors, independent of any transport. Their messages are safe to show callers."""


class ServeError(Exception):
    """The server can't start with these settings, or can't continue."""


class RequestError(Exception):
    """A request, or one of its images, has no answer."""

    status: str  # Its name in logs and metrics. Each transport maps it to a status code.


class InvalidRequestError(RequestError):
    status = "INVALID_ARGUMENT"


class TooLargeError(InvalidRequestError):
    pass


class StalledError(RequestError):
    status = "DEADLINE_EXCEEDED"


class ForbiddenError(RequestError):
    status = "PERMISSION_DENIED"


class UnauthenticatedError(RequestError):
    status = "UNAUTHENTICATED"


class UnknownModelError(RequestError):
    status = "NOT_FOUND"


class QueueFullError(RequestError):
    status = "RESOURCE_EXHAUSTED"


class NotReadyError(RequestError):
    status = "UNAVAILABLE"


class InternalError(RequestError):
    status = "INTERNAL"

    def __init__(self) -> None:
        super().__init__("The server failed while classifying the image. See the server's log.")


def drop_frames(error: BaseException) -> None:
    """They would hold the request's bytes until the next garbage collection."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
