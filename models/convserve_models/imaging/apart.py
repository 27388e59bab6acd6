"""Decoding one huge picture in a process of its own.

Pillow copies a WebP's or an AVIF's pixels while it holds the GIL, which for a huge one would stop
every other request for up to a second.
"""

import contextlib
import io
import subprocess
import sys
import warnings

import numpy as np
from numpy.typing import NDArray

from convserve_models.errors import ImageError
from convserve_models.imaging.budget import check_wanted

_POLL_SECONDS = 0.1
_BAD_IMAGE = 65  # The exit code that comes with an ImageError's message.


def decode_apart(source: bytes, channels: int, reduction: int) -> tuple[NDArray[np.uint8], int]:
    """As Picture.decode. It stops as soon as the picture is no longer wanted."""
    command = [
        sys.executable,
        "-P",
        "-c",
        f"import {__name__} as m; m.main({channels}, {reduction})",
    ]
    pipe = subprocess.PIPE
    # In a session of its own, so that Ctrl-C leaves it to finish a call under way.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        try:
            assert process.stdin
            process.stdin.write(len(source).to_bytes(8) + source)
            while process.returncode is None:
                check_wanted()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, _ = process.communicate(timeout=_POLL_SECONDS)
        finally:
            process.kill()
    if process.returncode == _BAD_IMAGE:
        raise ImageError(output.decode())
    if process.returncode:
        raise RuntimeError(f"The decoding process ended with {process.returncode}.")
    return np.load(io.BytesIO(output)), reduction


def main(channels: int, reduction: int) -> None:
    """That process."""
    from convserve_models.imaging.picture import decode_here

    warnings.filterwarnings("ignore", module="PIL")
    source = sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(8)))
    try:
        np.save(output := io.BytesIO(), decode_here(source, channels, reduction))
    except ImageError as error:
        print(error, end="")
        sys.exit(_BAD_IMAGE)
    sys.stdout.buffer.write(output.getbuffer())
