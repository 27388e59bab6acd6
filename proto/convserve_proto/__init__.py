"""The wire protocol, and the facts about it that client and server must agree on."""

SERVICE_NAME = "convserve.v1.Classifier"
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_IMAGES_PER_MESSAGE = 1024
DEFAULT_TOP_K = 5
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 50051
