"""The convserve client. It needs grpcio and protobuf, and nothing of the server's."""

from convserve.async_client import AsyncClient
from convserve.client import Client
from convserve.errors import (
    AuthenticationError,
    ConvserveError,
    DeadlineExceededError,
    InvalidImageError,
    ModelNotFoundError,
    OverloadedError,
    UnavailableError,
)
from convserve.images import ImageLike
from convserve.results import ModelInfo, Prediction, Result, Timing
from convserve.route import Tls

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "ConvserveError",
    "DeadlineExceededError",
    "ImageLike",
    "InvalidImageError",
    "ModelInfo",
    "ModelNotFoundError",
    "OverloadedError",
    "Prediction",
    "Result",
    "Timing",
    "Tls",
    "UnavailableError",
]
