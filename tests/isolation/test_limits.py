import math
import os

import pytest

from pytest_e2e_accuracy.isolation.system import cgroups, limits

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.max": "1000\n",
    "sys/fs/cgroup/pod/job/memory.current": "600\n",
    "sys/fs/cgroup/pod/job/memory.stat": "anon 400\ninactive_file 200\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "600\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
}
UNLIMITED = {
    "proc/self/cgroup": "1:cpu:/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        (VERSION_2, 2.5, 600),
        (VERSION_1_IN_A_CONTAINER, 2.5, 600),
        (UNLIMITED, math.inf, math.inf),
        ({}, math.inf, math.inf),
    ],
)
def test_the_tightest_cgroup_counts(tmp_path, files, cores, memory):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cgroups.cpu_quota(tmp_path), cgroups.free_memory(tmp_path)) == (cores, memory)


def test_affinity_counts():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert limits.usable_cores() == limits.worker_count() == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(("gib", "workers"), [(128, 16), (9, 4), (1, 1)])
def test_memory_can_leave_cores_without_a_worker(monkeypatch, gib, workers):
    monkeypatch.setattr(limits, "usable_cores", lambda: 16)
    monkeypatch.setattr(limits, "usable_memory", lambda: gib * limits.GIB)
    assert limits.worker_count() == workers
