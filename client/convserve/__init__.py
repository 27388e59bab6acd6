"""Clients for a convserve server, and `load`, which runs a model without a server."""

from convserve._transport.route import Tls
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
from convserve.local import LocalModel, load
from convserve.results import ModelInfo, Prediction, Result, Timing

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "ConvserveError",
    "DeadlineExceededError",
    "ImageLike",
    "InvalidImageError",
    "LocalModel",
    "ModelInfo",
    "ModelNotFoundError",
    "OverloadedError",
    "Prediction",
    "Result",
    "Timing",
    "Tls",
    "UnavailableError",
    "load",
]
