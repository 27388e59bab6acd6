"""Giving freed memory back to the system."""

import ctypes
import gc

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_free_memory() -> None:
    """gRPC's ended calls hold their bytes in reference cycles, and glibc keeps what is freed."""
    gc.collect()
    if _TRIM:
        _TRIM(0)
