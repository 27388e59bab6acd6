"""JPEGs that hold every pixel and lack only the end marker, as some phones' panoramas do."""

import re

import simplejpeg

_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")  # Those left out occur inside a scan.
_SCAN, _END = b"\xff\xda", b"\xff\xd9"


def ends_in_padding(data: bytes) -> bool:
    """Whether zeros take the place of the end marker, as in an unfinished download."""
    return data.rfind(_END) < data.rfind(_SCAN) and data.endswith(b"\0")


def with_end_marker(data: bytes, components: int) -> bytes | None:
    """The JPEG, ended after its last scan. None if any of its pixels are lost."""
    place, missing = 2, 64 * components  # The coefficients that no scan has completed.
    while missing > 0:
        if not (marker := _MARKER.search(data, place)) or marker[0] == _END:
            return None
        start = marker.end()
        place = start + int.from_bytes(data[start : start + 2])
        if marker[0] == _SCAN and len(header := data[start + 2 : place]) > 3:
            first, last, bits = header[-3:]
            missing -= 0 if bits & 0x0F else header[0] * (last - first + 1)

    following = _MARKER.search(data, place)
    ended = data[: following.start() if following else None].rstrip(b"\0")
    ended += b"\0" * ended.endswith(b"\xff") + _END
    try:
        simplejpeg.decode_jpeg(ended, "GRAY", min_height=1, min_width=1)
    except ValueError as warning:
        return ended if "extraneous bytes before marker 0xd9" in str(warning) else None
    return ended
