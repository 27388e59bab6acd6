"""The GPU's JPEG engines, through NVIDIA's nvJPEG library.

One call decodes a whole batch without the GIL, into a buffer of ours. NVIDIA's Python wrapper takes
the GIL several times for each image.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

# From nvjpeg.h.
_BACKEND_HARDWARE = 3
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5  # As libjpeg does it.
_OUTPUT_INTERLEAVED_RGB = 5
_IMAGE = np.dtype([("channel", "u8", 4), ("pitch", "u8", 4)])


class NoJpegEngineError(Exception):
    """Many GPUs have none."""


@functools.cache
def _libraries() -> tuple[ctypes.CDLL, ctypes.PyDLL]:
    """For long calls, which release the GIL, and for short ones, which keep it."""
    path = load_nvidia_dynamic_lib("nvjpeg").abs_path
    return ctypes.CDLL(path), ctypes.PyDLL(path)


class JpegEngine:
    """For one thread at a time, on the GPU that was current when it was made."""

    def __init__(self) -> None:
        self._long, self._short = _libraries()
        self._handle, self._state, self._header = c_void_p(), c_void_p(), c_void_p()
        self._batch_size = 0
        flags = _UPSAMPLING_WITH_INTERPOLATION
        if status := (
            self._long.nvjpegCreateEx(_BACKEND_HARDWARE, None, None, flags, byref(self._handle))
            or self._long.nvjpegJpegStateCreate(self._handle, byref(self._state))
            or self._long.nvjpegJpegStreamCreate(self._handle, byref(self._header))
        ):
            raise NoJpegEngineError(f"nvJPEG's status is {status}")

    def takes(self, jpeg: bytes, width: int, height: int) -> bool:
        """Its buffer is sized by another parser's reading of the header, so the two must agree."""
        library, handle, header = self._short, self._handle, self._header
        unsupported, columns, rows = c_int(1), c_int(), c_int()
        return not (
            library.nvjpegJpegStreamParseHeader(handle, jpeg, c_size_t(len(jpeg)), header)
            or library.nvjpegDecodeBatchedSupported(handle, header, byref(unsupported))
            or unsupported
            or library.nvjpegJpegStreamGetFrameDimensions(header, byref(columns), byref(rows))
            or (columns.value, rows.value) != (width, height)
        )

    def decode(
        self, jpegs: Sequence[bytes], addresses: Sequence[int], pitches: Sequence[int], stream: int
    ) -> bool:
        """Queues the work on the stream. If it returns False, none of the pixels can be trusted."""
        count, targets = len(jpegs), np.zeros(len(jpegs), _IMAGE)
        targets["channel"][:, 0], targets["pitch"][:, 0] = addresses, pitches
        failed = (
            count != self._batch_size
            and self._long.nvjpegDecodeBatchedInitialize(
                self._handle, self._state, count, 1, _OUTPUT_INTERLEAVED_RGB
            )
        ) or self._long.nvjpegDecodeBatched(
            self._handle,
            self._state,
            (c_char_p * count)(*jpegs),
            (c_size_t * count)(*map(len, jpegs)),
            c_void_p(targets.ctypes.data),
            c_void_p(stream),
        )
        self._batch_size = 0 if failed else count  # Initializing also clears a failure.
        return not failed

    def release(self) -> None:
        self._long.nvjpegJpegStreamDestroy(self._header)
        self._long.nvjpegJpegStateDestroy(self._state)
        self._long.nvjpegDestroy(self._handle)
