"""Capturing a function as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

# An eager batch and evaluation allocate outside the graph's pool, and an uncompiled loss takes
# three times the memory of a compiled one.
_MIN_FREE_BYTES_PER_POOL_BYTE = 3


def supports_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured, nor can an autograd node that was created on it."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        yield
    torch.cuda.synchronize(device)


def capture_cuda_graph(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Call `function`, capture it on the current stream, and return a function that replays it."""
    function()  # lazy initialization, such as that of the optimizer's state, must not be captured
    gc.collect()  # destroying an earlier run's graph during the capture would invalidate it
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    reserved_bytes, stream = torch.cuda.memory_reserved(), torch.cuda.current_stream()
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.graph(graph, pool, stream):
            result = function()
    except RuntimeError as error:
        _end_failed_capture(pool, stream)
        # Ending an invalid capture raises a second error, which hides the cause.
        raise error.__context__ or error from None
    pool_bytes = torch.cuda.memory_reserved() - reserved_bytes
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < _MIN_FREE_BYTES_PER_POOL_BYTE * pool_bytes:
        raise MemoryError(
            f"the graph reserves {pool_bytes / 1e9:.1f} GB, which leaves only "
            f"{free_bytes / 1e9:.1f} GB for evaluation and for batches of other shapes"
        )

    def replay_graph() -> Tensor:
        graph.replay()
        return result.clone()

    return replay_graph


def _end_failed_capture(pool: tuple[int, int], stream: torch.cuda.Stream) -> None:
    """After an invalid capture, torch leaves its allocator and its generator in capture mode."""
    with suppress(RuntimeError):  # it has ended already, unless CUDA invalidated the capture
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):  # a valid capture resets it
        torch.zeros((), device="cuda")
