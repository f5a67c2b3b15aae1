"""Test CPU and memory limits, on mock cgroup trees of a machine with 32 cores and 64 CPUs."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from lmtrain.utils import resources
from lmtrain.utils.runtime import use_default_torch_settings

RAM_BYTES, SWAP_BYTES = 1000, 100
# Each is the text of /proc/self/cgroup and of /proc/self/mountinfo.
V2 = ("0::/job/step\n", "1 0 0:1 / root rw shared:9 - cgroup2 cgroup2 rw\n")
V2_CONTAINER = ("0::/\n", V2[1])
V1 = (
    "4:memory:/job/step\n3:cpuset:/other\n2:cpu,cpuacct:/job/step\n0::/\n",
    "1 0 0:1 / / rw - ext4 /dev/sda1 rw\n"
    "2 1 0:2 / root/cpuset rw - cgroup cgroup rw,cpuset\n"
    "3 1 0:3 / root/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "4 1 0:4 / root/memory rw - cgroup cgroup rw,memory\n"
    "5 1 0:5 / root/unified rw - cgroup2 cgroup2 rw\n",
)
V1_CONTAINER = (V1[0], V1[1].replace(" / root/", " /job/step root/"))


@pytest.fixture(autouse=True)
def mock_machine(monkeypatch):
    def clear_caches():
        resources.get_cpu_limit.cache_clear()
        resources.get_default_thread_counts.cache_clear()

    monkeypatch.setattr(resources, "_PROC_DIRECTORY", Path("proc"))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=RAM_BYTES))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=SWAP_BYTES))
    clear_caches()
    yield
    clear_caches()


def write_cgroup_tree(layout, values_by_path):
    files = {f"root/{path}": f"{value}\n" for path, value in values_by_path.items()}
    for path, text in (files | {"proc/cgroup": layout[0], "proc/mountinfo": layout[1]}).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


@pytest.mark.parametrize(
    ("layout", "files", "expected"),
    [
        (V2, {"job/step/memory.max": "max", "other/memory.max": 1}, 1100),
        (V2, {"job/step/memory.max": 500, "job/memory.max": 300}, 400),
        (V2, {"job/step/memory.max": 500, "job/memory.swap.max": 0}, 500),
        (V2_CONTAINER, {"memory.max": 200}, 300),
        (V1, {"memory/job/step/memory.limit_in_bytes": 2**63 - 4096}, 1100),
        (V1, {"memory/job/memory.limit_in_bytes": 300}, 400),
        (V1_CONTAINER, {"memory/memory.memsw.limit_in_bytes": 250}, 250),
    ],
)
def test_host_memory_follows_lowest_cgroup_limit(layout, files, expected):
    write_cgroup_tree(layout, files)
    assert resources.get_host_memory_bytes() == expected


@pytest.mark.parametrize(
    ("layout", "files", "expected"),
    [
        (V2, {"job/step/cpu.max": "max 100000"}, 64),
        (V2, {"job/step/cpu.max": "800000 100000", "job/cpu.max": "125000 50000"}, 3),
        (V2_CONTAINER, {"cpu.max": "10000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        (V1, {"cpu/job/cpu.cfs_quota_us": 400000, "cpu/job/cpu.cfs_period_us": 100000}, 4),
        (V1_CONTAINER, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_cpu_limit_follows_lowest_cgroup_quota(layout, files, expected):
    write_cgroup_tree(layout, files)
    assert resources.get_cpu_limit() == expected


def test_limits_without_cgroups_or_affinity_are_machine_totals(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert (resources.get_cpu_limit(), resources.get_host_memory_bytes()) == (64, 1100)


@pytest.mark.parametrize(
    ("quota", "affinity_count", "initial_count", "environment_value", "expected"),
    [
        (4, 64, 32, "", 4),
        (48, 64, 32, "", 32),
        (64, 6, 32, "", 6),
        (4, 16, 8, "", 4),
        (4, 64, 32, "32", 32),
        (4, 64, 12, "", 12),
        (4, 64, 2, "", 2),
    ],
    ids=["quota", "high quota", "affinity", "both", "variable", "caller more", "caller fewer"],
)
def test_thread_count_follows_cpu_limit_unless_user_sets_it(
    monkeypatch, quota, affinity_count, initial_count, environment_value, expected
):
    write_cgroup_tree(V2, {"job/cpu.max": f"{quota}000 1000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity_count))
    monkeypatch.setenv("OMP_NUM_THREADS", environment_value)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    thread_counts = [initial_count]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    with use_default_torch_settings(), use_default_torch_settings():
        assert torch.get_num_threads() == expected
    assert torch.get_num_threads() == initial_count
