"""The wire protocol, and the constants that the client and the server must agree on."""

from typing import NamedTuple

SERVICE_NAME = "convserve.v1.Classifier"
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_IMAGES_PER_MESSAGE = 1024
DEFAULT_TOP_K = 5
TAG_THRESHOLD = 0.5  # A sigmoid head's class counts as present at this probability or above.
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 50051
DEFAULT_HTTP_PORT = 8080
# How often the client pings. The server accepts pings at twice this rate, as a margin.
KEEPALIVE_MS = 20_000

OIP_SERVICE_NAME = "inference.GRPCInferenceService"
OIP_HEADER_LENGTH = "Inference-Header-Content-Length"  # The length of the JSON before the tensors.


class RawImage(NamedTuple):
    """Decoded pixels as a caller describes them, not yet checked."""

    height: int
    width: int
    channels: int
    data: bytes


ImageSource = bytes | RawImage  # The bytes are the contents of an image file.
