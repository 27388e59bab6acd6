"""The server's failures, free of any transport. Their messages are safe to send to callers."""


class ServeError(Exception):
    """The server can't start as it was asked to, or can't go on."""


class RequestError(Exception):
    """A request, or one of its images, has no answer."""


class InvalidRequestError(RequestError):
    pass


class UnknownModelError(RequestError):
    pass


class QueueFullError(RequestError):
    pass


class NotReadyError(RequestError):
    pass


class InternalError(RequestError):
    def __init__(self) -> None:
        super().__init__("The server failed while classifying the image. Its log has the cause.")
