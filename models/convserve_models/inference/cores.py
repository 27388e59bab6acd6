"""How many cores, and how much memory, this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The smaller of the CPU affinity and the cgroup quota. A container sees all of its host."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def memory_limit(root: Path = Path("/")) -> float:
    """The cgroup's, in bytes. It is infinite if there is none."""
    limits = _limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min((limit for (limit,) in limits), default=math.inf)


def _limits(
    root: Path, controller: str, version_2: list[str], version_1: list[str]
) -> Iterator[list[int]]:
    """The numbers in those files, for this process's cgroup and for each one above it."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", version_2
        elif controller in controllers.split(","):
            mount, files = f"sys/fs/cgroup/{controller}", version_1
        else:
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError):
                folder = root / mount / level
                words = " ".join((folder / name).read_text() for name in files).split()
                if words[0] not in ("max", "-1"):
                    yield [int(word) for word in words]
