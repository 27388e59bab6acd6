"""Refusing a message of millions of empty fields, which would take gigabytes to parse."""

import contextlib

from convserve_proto import MAX_IMAGES_PER_MESSAGE
from convserve_server.errors import InvalidRequestError

_MAX_FIELDS = 2 * MAX_IMAGES_PER_MESSAGE
_VARINT, _LENGTH_DELIMITED = 0, 2  # Protobuf's wire types.
_FIXED_BYTES = {1: 8, 5: 4}


def check_field_count(message: bytes) -> None:
    """It skips over the top level. Whatever is malformed is left for the parser to find."""
    place = 0

    def varint() -> int:
        nonlocal place
        value = 0
        for shift in range(0, 70, 7):
            value, place = value | (message[place] & 127) << shift, place + 1
            if message[place - 1] < 128:
                break
        return value

    with contextlib.suppress(IndexError):  # The end of the message.
        for _ in range(_MAX_FIELDS):
            kind = varint() & 7
            value = varint() if kind in (_VARINT, _LENGTH_DELIMITED) else 0
            place += value if kind == _LENGTH_DELIMITED else _FIXED_BYTES.get(kind, 0)
        raise InvalidRequestError(
            "The request has thousands of parts, but a request may have at most "
            f"{MAX_IMAGES_PER_MESSAGE} images. Split it into smaller requests."
        )
