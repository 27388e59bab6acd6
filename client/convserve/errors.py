"""The errors that the client raises. It converts every gRPC exception into one of these."""


class ConvserveError(Exception):
    """The base class of all the errors. It is raised directly if the server fails unexpectedly."""


class InvalidImageError(ConvserveError):
    """The image is missing, damaged, too large, or in an unsupported format."""


class ModelNotFoundError(ConvserveError):
    """The server has no such model or version, or it has several models and none was named."""


class OverloadedError(ConvserveError):
    """The server is too busy to answer in time, even after the retries."""


class UnavailableError(ConvserveError):
    """The server can't be reached, is still loading, or is shutting down."""


class DeadlineExceededError(ConvserveError):
    """No answer came within the timeout."""


class AuthenticationError(ConvserveError):
    """The server requires an API key, and the key was missing or wrong."""
