"""Times networks against each other."""

import math
import time
from collections.abc import Callable


def milliseconds(*runs: Callable[[], object]) -> list[float]:
    """Alternates the runs, and returns each one's minimum CPU time, which resists host noise."""
    best = [math.inf] * len(runs)
    rounds = 0
    end = time.thread_time() + 0.5
    while rounds < 3 or time.thread_time() < end:
        rounds += 1
        for place, run in enumerate(runs):
            start = time.thread_time()
            run()
            best[place] = min(best[place], (time.thread_time() - start) * 1000)
    return best
