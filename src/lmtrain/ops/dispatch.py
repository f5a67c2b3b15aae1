"""The choice between tuned kernels and reference implementations, and of what is compiled.

The reference implementations have static shapes and read no tensor's value on the host, so they
can be compiled and captured in a CUDA graph. The CPU kernels may do both.
"""

from collections.abc import Callable
from functools import cache
from typing import Protocol, TypeVar, TypeVarTuple

import torch
from torch import Tensor

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# Below this many multiplications in a product, the overhead of a oneDNN call exceeds its gain.
MIN_ONEDNN_MULTIPLICATIONS = 1 << 23
_MAX_FLASH_HEAD_SIZE = 128
_MAX_FLASH_SEQUENCE_COUNT = 65_535  # CUDA's limit on a grid's second dimension


def _find_onednn_dtypes() -> set[torch.dtype]:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not (has_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return set()
    capabilities = torch.cpu.get_capabilities()
    # In fp32, oneDNN has twice the rate of MKL on AMD processors, and a lower rate on Intel's.
    dtypes = set() if "Intel" in capabilities["cpu_name"] else {torch.float32}
    return dtypes | {torch.bfloat16} if capabilities.get("avx512_bf16") else dtypes


_ONEDNN_DTYPES = _find_onednn_dtypes()


def should_use_cpu_kernel(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def get_matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which matrix products with `tensor` run, given autocast."""
    device_type = "cpu" if tensor.is_cpu else tensor.device.type  # the latter is slow
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def get_cpu_kernel_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the matmul dtype of `tensor` if the CPU's matmul kernels apply to it, else None."""
    if not should_use_cpu_kernel(tensor):
        return None
    dtype = get_matmul_dtype(tensor)
    return dtype if dtype in (torch.float32, torch.bfloat16) else None


def should_use_onednn(tensor: Tensor, multiplication_count: int) -> bool:
    is_large = multiplication_count >= MIN_ONEDNN_MULTIPLICATIONS
    return is_large and tensor.is_cpu and tensor.dtype in _ONEDNN_DTYPES


def should_align_sizes(tensor: Tensor) -> bool:
    """Return whether products with `tensor` are padded for tensor cores, which take 16 bits."""
    return not should_use_cpu_kernel(tensor) and get_matmul_dtype(tensor).itemsize == 2


def should_use_flash_attention(hidden: Tensor, head_count: int, head_size: int) -> bool:
    """`hidden` is [batch, length, width]."""
    if not (hidden.is_cuda and should_align_sizes(hidden)):
        return False
    fits_grid = 2 * head_count * len(hidden) <= _MAX_FLASH_SEQUENCE_COUNT  # see build_flash_mask
    return fits_grid and head_size <= _MAX_FLASH_HEAD_SIZE and _has_flash_attention(hidden.device)


@cache
def _has_flash_attention(device: torch.device) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


class RegionRunner(Protocol):
    """Calls a region: a function with static shapes that is worth compiling."""

    def __call__(
        self, region: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result: ...


def run_eagerly(region: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    return region(*arguments)


def run_compiled(region: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Pass a module as an argument of an unbound method, so all layers share one compilation."""
    result: Result = _compile_region(region)(*arguments)
    return result


@cache
def _compile_region(region: Callable[..., Result]) -> Callable[..., Result]:
    # fullgraph=True would turn torch's recompile limit into an error.
    return torch.compile(region, dynamic=False)
