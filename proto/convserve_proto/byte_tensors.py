"""The Open Inference Protocol's raw BYTES format: a 4-byte length precedes each element."""

from collections.abc import Iterable


def pack(elements: Iterable[bytes]) -> bytes:
    return b"".join(part for data in elements for part in (len(data).to_bytes(4, "little"), data))


def unpack(raw: bytes | memoryview, count: int) -> list[bytes] | None:
    """Returns None unless `raw` consists of exactly `count` elements."""
    elements, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        elements.append(bytes(raw[start:end]))
    return elements if end == len(raw) else None
