import math
import os

import pytest

from convserve_models.inference.cores import memory_limit, usable_cores

V1 = {
    "proc/self/cgroup": "3:cpu,cpuacct:/docker/1\n2:cpuset:/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}
V2 = {"proc/self/cgroup": "0::/pod/box\n"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, 8),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n"}, 3),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000\n"}, 8),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "50000 100000\n"}, 1),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "200000 100000\n"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "6400000 100000\n"}, 8),
    ],
)
def test_the_smaller_of_affinity_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("text", "limit"), [("max\n", math.inf), ("1073741824\n", 2**30)])
def test_a_containers_memory_limit(tmp_path, text, limit):
    for name, content in (V2 | {"sys/fs/cgroup/pod/memory.max": text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert memory_limit(tmp_path) == limit
