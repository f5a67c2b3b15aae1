"""Find the CPUs and memory that this process may use, as limited by a container or a scheduler."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

_PROC_DIRECTORY = Path("/proc/self")


def get_host_memory_bytes() -> int:
    """Return the RAM plus the swap space, within the limits of the cgroups."""

    def apply_limits(byte_count: int, *file_names: str) -> int:
        return min([byte_count, *(limit for (limit,) in _read_limits("memory", *file_names))])

    ram_bytes = apply_limits(psutil.virtual_memory().total, "memory.max")
    ram_bytes = apply_limits(ram_bytes, "memory.limit_in_bytes")
    swap_bytes = apply_limits(psutil.swap_memory().total, "memory.swap.max")
    return apply_limits(ram_bytes + swap_bytes, "memory.memsw.limit_in_bytes")


@cache
def get_cpu_limit() -> int:
    """Return the number of CPUs in the affinity mask, or a cgroup's quota if that is lower."""
    quotas = [
        *_read_limits("cpu", "cpu.max"),
        *_read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([_count_affinity_cpus(), *(math.ceil(quota / period) for quota, period in quotas)])


@cache
def get_default_thread_counts() -> set[int]:
    """Return the counts that torch builds default to: the cores of the machine or of the mask."""
    cpu_count, affinity_count = os.cpu_count() or 1, _count_affinity_cpus()
    core_count = psutil.cpu_count(logical=False) or cpu_count
    return {core_count, affinity_count, affinity_count * core_count // cpu_count}


def _count_affinity_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _read_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the numbers in `file_names` for each cgroup of `controller` that sets a limit."""
    with suppress(OSError):  # only Linux has cgroups
        for directory in _find_cgroup_directories(controller):
            with suppress(OSError, ValueError):  # no limit is "max" in v2, and -1 in v1
                text = " ".join((directory / name).read_text("ascii") for name in file_names)
                if "-" not in text:
                    yield [int(word) for word in text.split()]


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in v1 and v2. See cgroups(7) and proc(5)."""
    cgroup_by_controller: dict[str, PurePosixPath] = {}  # in v2, the controller is ""
    for line in _read_proc_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        cgroup_by_controller |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _read_proc_lines("mountinfo"):
        fields = line.split(" ")
        (mount_root, mount_point), (file_system, _, options) = fields[3:5], fields[-3:]
        if file_system == "cgroup2" or controller in options.split(","):
            cgroup = cgroup_by_controller.get("" if file_system == "cgroup2" else controller)
            # A container may mount only the subtree `mount_root` of the hierarchy.
            for ancestor in [cgroup, *cgroup.parents] if cgroup else []:
                if ancestor.is_relative_to(mount_root):
                    yield Path(mount_point, ancestor.relative_to(mount_root))


def _read_proc_lines(file_name: str) -> Iterator[str]:
    return map(os.fsdecode, (_PROC_DIRECTORY / file_name).read_bytes().splitlines())
