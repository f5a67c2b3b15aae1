"""Join the process group and run collectives. Every rank must make the same calls, in order.

Python objects are exchanged over gloo, even with GPUs, to avoid synchronizing with a device.
"""

import atexit
import io
import os
import pickle
import socket
import tempfile
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from lmtrain.distributed.processes import RankInfo, get_torchrun_rank_info, run_processes
from lmtrain.distributed.rendezvous import connect_torchrun_store
from lmtrain.errors import InputError, LmtrainError
from lmtrain.utils.console import disable_console_output
from lmtrain.utils.runtime import select_device

T = TypeVar("T")

# Idle ranks may wait for an evaluation or a download for longer than torch's default timeout.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


class ProcessGroupError(LmtrainError):
    """Report that the workers could not connect to each other."""


class DistributedContext:
    """Hold this process's rank and run collectives. A single process needs no process group."""

    def __init__(self, rank_info: RankInfo | None = None) -> None:
        rank_info = rank_info or RankInfo()
        self.rank, self.world_size = rank_info.rank, rank_info.world_size
        self.local_rank, self.local_world_size = rank_info.local_rank, rank_info.local_world_size
        self.is_single_process = self.world_size == 1
        self.is_rank_zero = self.rank == 0  # only rank 0 writes to the run directory
        self.device_group: dist.ProcessGroup | None = None
        self._long_timeout_group = (
            None if self.is_single_process else dist.new_group(timeout=_COLLECTIVE_TIMEOUT)
        )

    def initialize_device(self, device_name: str) -> torch.device:
        device = self.run_on_all_ranks(lambda: select_device(device_name, self.local_rank))
        device_types = self.all_gather_objects(device.type)
        if len(set(device_types)) > 1:
            raise InputError(
                f"train.device={device_name} must select one device type on all ranks, got "
                f"{', '.join(device_types)}. Give each rank a usable GPU, or set train.device=cpu"
            )
        if device.type == "cuda" and not self.is_single_process:
            torch.cuda.set_device(device)
            # Windows has no NCCL. gloo copies CUDA tensors through the host.
            self.device_group = dist.new_group(backend="nccl" if dist.is_nccl_available() else None)
        return device

    def run_on_all_ranks(self, function: Callable[[], T]) -> T:
        """Call `function` on every rank, then wait for all ranks, up to `_COLLECTIVE_TIMEOUT`.

        An `LmtrainError` or `OSError` on any rank is raised on every rank.
        """
        try:
            result = function()
        except (LmtrainError, OSError) as error:
            self.all_gather_objects(error, self._long_timeout_group)
            raise
        for remote_error in filter(None, self.all_gather_objects(None, self._long_timeout_group)):
            raise remote_error
        return result

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and broadcast its result to every rank."""
        results = self.run_on_all_ranks(lambda: [function()] if self.is_rank_zero else [])
        if not self.is_rank_zero:
            results.append(_receive_broadcast())
        elif not self.is_single_process:
            _send_broadcast(results[0])
        return results[0]

    def run_local_rank_zero_first(self, function: Callable[[], T]) -> T:
        """Call `function` on local rank 0, then on the other ranks, which can reuse its cache."""
        results = self.run_on_all_ranks(lambda: [function()] if self.local_rank == 0 else [])
        return self.run_on_all_ranks(lambda: results[0] if results else function())

    def all_gather_objects(self, value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
        values = [value] * self.world_size
        if not self.is_single_process:
            dist.all_gather_object(values, value, group)
        return values

    def gather_on_rank_zero(self, value: T) -> list[T]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        values = [value] * self.world_size if self.is_rank_zero else None
        if not self.is_single_process:
            dist.gather_object(value, values, dst=0)
        return values or []

    def all_reduce_max(self, *values: float) -> list[float]:
        if self.is_single_process:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` across ranks in place, and return it."""
        if not self.is_single_process:
            dist.all_reduce(tensor, group=self.device_group)
        return tensor

    def all_gather_tensors(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's `tensor`, which must have the same shape on all ranks."""
        tensors = [torch.empty_like(tensor) for _ in range(self.world_size)]
        dist.all_gather(tensors, tensor, group=self.device_group)
        return tensors


def _send_broadcast(value: object) -> None:
    """Broadcast `value` from rank 0, sending its tensors separately from the pickle.

    Pickling a checkpoint together with its tensors uses four times its size in memory.
    """
    tensors: list[Tensor] = []

    class TensorExtractingPickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            if not isinstance(obj, Tensor):
                return None
            tensors.append(obj)
            return tuple(obj.shape), obj.dtype

    buffer = io.BytesIO()
    TensorExtractingPickler(buffer).dump(value)
    dist.broadcast_object_list([buffer.getvalue()], src=0)
    while tensors:
        dist.broadcast(tensors.pop(0).contiguous(), src=0)


def _receive_broadcast() -> Any:
    class TensorReceivingUnpickler(pickle.Unpickler):
        def persistent_load(self, tensor_metadata: Any) -> Tensor:
            shape, dtype = tensor_metadata
            tensor = torch.empty(shape, dtype=dtype)
            dist.broadcast(tensor, src=0)
            return tensor

    payloads = [b""]
    dist.broadcast_object_list(payloads, src=0)
    return TensorReceivingUnpickler(io.BytesIO(payloads[0])).load()


def launch_workers(function: Callable[[DistributedContext], T], world_size: int) -> T:
    """Call the picklable `function` on `world_size` ranks, spawning them unless under torchrun."""
    if world_size == 1:
        return function(DistributedContext())
    rank_info = get_torchrun_rank_info()
    if rank_info is not None:
        result = _run_with_barriers(function, _join_process_group(rank_info))
        atexit.register(dist.destroy_process_group)
        return result
    with tempfile.TemporaryDirectory(prefix="lmtrain-") as directory:
        store_path = Path(directory, "store")
        thread_count = max(1, torch.get_num_threads() // world_size)
        run_rank = partial(_run_spawned_rank, function, store_path, world_size, thread_count)
        return run_processes(run_rank, world_size)


def broadcast_startup_error(error: Exception, rank_info: RankInfo) -> None:
    """Send an `error` raised before `launch_workers` to the other torchrun ranks, or they hang."""

    def raise_error() -> None:
        raise error

    if not dist.is_initialized() and not isinstance(error, ProcessGroupError):
        _join_process_group(rank_info).run_on_all_ranks(raise_error)


def _run_spawned_rank(
    function: Callable[[DistributedContext], T],
    store_path: Path,
    world_size: int,
    thread_count: int,
    rank: int,
) -> T:
    if os.name == "posix":
        # Bind to the loopback interface (index 1), so that no port is exposed to the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    torch.set_num_threads(thread_count)
    rank_info = RankInfo(rank, world_size, local_rank=rank, local_world_size=world_size)
    store = dist.FileStore(str(store_path), world_size)
    return _run_with_barriers(function, _join_process_group(rank_info, store))


def _join_process_group(rank_info: RankInfo, store: dist.Store | None = None) -> DistributedContext:
    """Connect to the other ranks through `store`, which by default is torchrun's."""
    rank, world_size = rank_info.rank, rank_info.world_size
    if rank != 0:
        disable_console_output()
    try:
        if store is None:
            store = connect_torchrun_store(rank_info)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        return DistributedContext(rank_info)
    except RuntimeError as error:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "unset")
        raise ProcessGroupError(
            f"rank {rank} could not connect to the other workers: {error}\n"
            f"On each machine, set GLOO_SOCKET_IFNAME (currently {interface}) to a network "
            "interface that the others can reach. Without it, gloo uses the host name's address, "
            "which may be a loopback address"
        ) from error


def _run_with_barriers(
    function: Callable[[DistributedContext], T], distributed: DistributedContext
) -> T:
    distributed.run_on_all_ranks(lambda: None)  # receives any `broadcast_startup_error`
    result = function(distributed)
    distributed.all_gather_objects(None)  # no rank may exit while another is in a collective
    return result


def wrap_data_parallel(
    model: nn.Module, sparse_parameters: Mapping[str, nn.Parameter], distributed: DistributedContext
) -> DistributedDataParallel:
    """Wrap `model` so that backward averages all gradients except those of `sparse_parameters`."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, [*sparse_parameters, *dict(model.named_buffers())]
    )
    for parameter in dict.fromkeys(sparse_parameters.values()):
        dist.broadcast(parameter.detach(), src=0, group=distributed.device_group)
    return DistributedDataParallel(model, process_group=distributed.device_group)


def average_sparse_gradient(gradient: Tensor, distributed: DistributedContext) -> Tensor:
    """Average `gradient` by all-gathering its rows, since only gloo all-reduces sparse tensors."""
    gradient = gradient.coalesce()
    row_indices, values = gradient.indices()[0], gradient.values()
    row_counts = distributed.all_gather_objects(len(row_indices))
    if not any(row_counts):
        return gradient
    padding = max(row_counts) - len(row_indices)

    def gather_rows(padded_tensor: Tensor) -> Tensor:
        shards = distributed.all_gather_tensors(padded_tensor)
        return torch.cat([shard[:count] for shard, count in zip(shards, row_counts, strict=True)])

    row_indices = gather_rows(F.pad(row_indices, (0, padding)))
    values = gather_rows(F.pad(values, (0, 0, 0, padding)))
    return torch.sparse_coo_tensor(
        row_indices[None], values / distributed.world_size, gradient.shape, check_invariants=False
    )
