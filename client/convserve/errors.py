"""The errors that the client raises. No gRPC exception gets past it."""


class ConvserveError(Exception):
    """The base of the others, and itself raised when the server fails unexpectedly."""


class InvalidImageError(ConvserveError):
    """The image is missing, damaged, too large, or of a kind that can't be read."""


class ModelNotFoundError(ConvserveError):
    """The server has no such model or version, or it has several models and none was named."""


class OverloadedError(ConvserveError):
    """The server is too busy to answer in time, and stayed so through the retries."""


class UnavailableError(ConvserveError):
    """The server can't be reached, is still loading, or is shutting down."""


class DeadlineExceededError(ConvserveError):
    """No answer came within the timeout."""


class AuthenticationError(ConvserveError):
    """The server needs an API key, and got none or a wrong one."""
