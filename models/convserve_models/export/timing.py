"""Timing networks against each other."""

import math
import time
from collections.abc import Callable


def milliseconds(*runs: Callable[[], object]) -> list[float]:
    """The least CPU time of alternating runs, which other work on the host disturbs least."""
    best, rounds, end = [math.inf] * len(runs), 0, time.thread_time() + 0.5
    while rounds < 3 or time.thread_time() < end:
        rounds += 1
        for place, run in enumerate(runs):
            start = time.thread_time()
            run()
            best[place] = min(best[place], (time.thread_time() - start) * 1000)
    return best
