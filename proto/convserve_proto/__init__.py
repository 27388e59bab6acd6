"""The wire protocol, and the facts about it that client and server must agree on."""

from typing import NamedTuple

SERVICE_NAME = "convserve.v1.Classifier"
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_IMAGES_PER_MESSAGE = 1024
DEFAULT_TOP_K = 5
TAG_THRESHOLD = 0.5  # The probability from which a sigmoid head's class counts as present.
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 50051
DEFAULT_HTTP_PORT = 8080
# A server drops a connection that pings more often than it allows, so it allows half of this.
KEEPALIVE_MS = 20_000

OIP_SERVICE_NAME = "inference.GRPCInferenceService"
OIP_HEADER_LENGTH = "Inference-Header-Content-Length"  # Of the JSON in front of binary tensors.


class RawImage(NamedTuple):
    """Decoded pixels as a caller describes them, not yet checked."""

    height: int
    width: int
    channels: int
    data: bytes


ImageSource = bytes | RawImage  # Bytes are those of a file.
