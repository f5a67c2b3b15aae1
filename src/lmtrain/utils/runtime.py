"""Manage the device, the random state, torch's global settings and the allocator."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from lmtrain.errors import InputError
from lmtrain.utils.console import log_message
from lmtrain.utils.gpu_support import describe_missing_kernels
from lmtrain.utils.resources import get_cpu_limit, get_default_thread_counts

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_RETAIN_MALLOC_OPTIONS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# mallopt(3) permanently disables glibc's dynamic threshold adjustment. Restore the thresholds to
# their upper limits, toward which freeing a training step's tensors would have raised them.
_DEFAULT_MALLOC_OPTIONS = {
    _M_MMAP_MAX: 65536,
    _M_MMAP_THRESHOLD: 32 << 20,
    _M_TRIM_THRESHOLD: 64 << 20,
}
# A reference count, stored as a list because `append` and `pop` are thread-safe.
_active_retain_contexts: list[None] = []
_log_message_once = cache(log_message)


def select_device(device_name: str, local_rank: int = 0) -> torch.device:
    is_automatic = device_name == "auto"
    if is_automatic:
        device_name = "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(device_name).is_available():
        raise InputError(
            f"train.device is {device_name}, but no such device is available to torch. "
            "Set train.device to auto or cpu"
        )
    if device_name != "cuda":
        return torch.device(device_name)
    gpu_count = torch.cuda.device_count()
    if local_rank >= gpu_count:
        raise InputError(
            f"train.devices requires one GPU per worker, but local rank {local_rank} has none: "
            f"this node's GPU count is {gpu_count}. Decrease train.devices or set train.device=cpu"
        )
    error_message = describe_missing_kernels(local_rank)
    if error_message is None:
        return torch.device(device_name, local_rank)
    if not is_automatic:
        raise InputError(f"train.device is cuda, but {error_message}")
    _log_message_once(f"train.device=auto selects the CPU, because {error_message}")
    return torch.device("cpu")


def select_thread_count() -> int:
    """Return torch's thread count, reduced to the CPU limit unless the user has chosen it."""
    thread_count = torch.get_num_threads()
    if (
        thread_count <= get_cpu_limit()
        or any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
        # torch does not record a call of set_num_threads, so only the value can show one.
        or thread_count not in get_default_thread_counts()
    ):
        return thread_count
    return get_cpu_limit()


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `tensor` to `device`, through pinned memory so that a CUDA copy does not block."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def get_rng_state(device: torch.device) -> dict[str, torch.Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(state: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def use_default_torch_settings() -> Iterator[None]:
    """Use the default dtype, grad mode, autocast, device and threads; restore them on exit."""
    with ExitStack() as stack:
        thread_count = select_thread_count()
        if thread_count != torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(thread_count)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))  # also enables grad mode
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # a device context slows every torch call
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore torch's RNG state on exit. CUDA has no state to restore until it is initialized."""
    gpu_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpu_indices, device_type="cuda"):
        yield


@contextmanager
def retain_freed_memory(device: torch.device) -> Iterator[None]:
    """Keep glibc from returning freed memory to the OS until the last active context exits.

    Reallocating a returned block causes a page fault per 4 kB, which is 20% of a CPU training step.
    Does nothing on other devices, with another C library, or if the user has configured malloc.
    """
    is_user_configured = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    if device.type != "cpu" or is_user_configured or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    _active_retain_contexts.append(None)
    try:
        for parameter, value in _RETAIN_MALLOC_OPTIONS.items():
            libc.mallopt(parameter, value)
        yield
    finally:
        _active_retain_contexts.pop()
        if not _active_retain_contexts:
            for parameter, value in _DEFAULT_MALLOC_OPTIONS.items():
                libc.mallopt(parameter, value)
            libc.malloc_trim(0)
