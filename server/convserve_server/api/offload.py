"""Keeping long steps off the event loop, which also answers health checks."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_MANY_VALUES = 20_000
CHUNK_VALUES = 50_000  # A library call holds the GIL throughout, so it gets this many at most.

# These steps need the GIL, so more threads would only take more memory.
_THREAD = ThreadPoolExecutor(1, "offload")


async def offloaded(values: int, step: Callable[[], T]) -> T:
    """`values` is about how many numbers or strings the step reads or writes."""
    if values < _MANY_VALUES:
        return step()
    return await asyncio.get_running_loop().run_in_executor(_THREAD, step)
