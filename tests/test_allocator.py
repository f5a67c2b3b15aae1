"""Test `retain_freed_memory`."""

import platform

import psutil
import pytest
import torch

from lmtrain.utils.runtime import retain_freed_memory

MEGABYTE = 1 << 20
CPU = torch.device("cpu")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_freed_memory_is_retained_until_outermost_context_exits():
    def get_rss_increase_mb():
        return (psutil.Process().memory_info().rss - baseline_rss) / MEGABYTE

    def allocate_and_free(megabytes):
        torch.ones(megabytes * MEGABYTE, dtype=torch.uint8)

    with retain_freed_memory(CPU):
        pass  # exiting releases the memory that earlier tests freed
    baseline_rss = psutil.Process().memory_info().rss
    with retain_freed_memory(CPU):
        with retain_freed_memory(CPU):
            allocate_and_free(200)
        assert get_rss_increase_mb() > 150
    assert get_rss_increase_mb() < 50
    allocate_and_free(1000)  # larger than any free chunk in the heap
    assert get_rss_increase_mb() < 50


@pytest.mark.parametrize(
    ("device_type", "environment_variable"),
    [("cuda", "UNRELATED"), ("cpu", "MALLOC_TRIM_THRESHOLD_")],
)
def test_allocator_is_unchanged_on_gpu_or_with_user_malloc_settings(
    device_type, environment_variable, monkeypatch
):
    monkeypatch.setenv(environment_variable, "1000000")
    loaded_libraries = []
    monkeypatch.setattr("ctypes.CDLL", loaded_libraries.append)
    with retain_freed_memory(torch.device(device_type)):
        assert not loaded_libraries
