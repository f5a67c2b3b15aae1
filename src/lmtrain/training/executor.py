"""Feeding batches to `train_step`: eagerly, or through static buffers, compiled or as a graph."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from lmtrain.config.schema import Config, compute_rank_columns, split_range_evenly
from lmtrain.data.batching import Batch, BatchIterator, create_rng
from lmtrain.distributed.context import wrap_data_parallel
from lmtrain.models.clusters import Capacities
from lmtrain.ops.linear import ALIGNMENT
from lmtrain.training import cuda_graph
from lmtrain.training.step import Chunk, StepComponents, StepRates, train_step
from lmtrain.utils.runtime import copy_to_device, get_rng_state, set_rng_state

_CAPACITY_SAMPLE_COUNT = 512
_CAPACITY_MARGIN = 1.05
# torch's default of 8 variants of a function is too few for several runs in one process.
_RECOMPILE_LIMIT = 128
_CONTEXT_DROPOUT_STREAM = 1  # distinguishes its seeds from those of train.varlen


class StepExecutor:
    """Runs this rank's columns of each batch, in chunks that each have a recurrent state."""

    def __init__(self, components: StepComponents, config: Config, column_length: int) -> None:
        model, distributed, train = components.model, components.distributed, config.train
        self._components, self._config, self._device = components, config, model.device
        self._rates = StepRates(*(torch.zeros((), device=self._device) for _ in StepRates._fields))
        columns = compute_rank_columns(train.batch_size, distributed.world_size, train.gpu0_bsz)
        # Every rank must run backward to join the gradient all-reduce. A rank with no columns
        # (train.gpu0_bsz=0) runs column 0 with a loss weight of 0.
        self._has_columns = bool(columns[distributed.rank])
        parts = split_range_evenly(columns[distributed.rank] or range(1), train.batch_chunk)
        self._chunk_columns = [part for part in parts if part]
        init_state = partial(
            model.init_state,
            context=config.train_context,
            max_slot_count=column_length,
            matmul_dtype=components.precision.dtype,
        )
        self._states = [init_state(len(part)) for part in self._chunk_columns]
        self._static_tokens = torch.empty(0)
        self._static_chunks: list[Chunk] = []
        self._is_compiled = False
        self._replay_graph: Callable[[], Tensor] | None = None
        if not distributed.is_single_process:
            self._wrap_data_parallel()

    def prepare_static_step(self, batches: BatchIterator, log: Callable[[str], None]) -> None:
        """Compile and capture the step, where the config asks for it. Changes no result."""
        train = self._config.train
        should_capture = train.cuda_graph and cuda_graph.supports_cuda_graphs(self._device)
        if should_capture and (obstacle := self._find_capture_obstacle()):
            log(f"Training without a CUDA graph, which cannot capture {obstacle}.")
            should_capture = False
        if not (should_capture or train.compile):
            return
        self._allocate_static_chunks(batches)
        if not self._static_chunks:
            return
        start_time = time.perf_counter()
        with cuda_graph.use_capture_stream(self._device) if should_capture else nullcontext():
            if train.compile:
                self._compile_static_step(log)
            if should_capture:
                with self._run_without_updates("CUDA graph capture", "without a graph", log):
                    self._replay_graph = cuda_graph.capture_cuda_graph(self._run_static_step)
        gc.collect()  # a failure's traceback can hold the graph's memory in a reference cycle
        modes = ["compiled"] * self._is_compiled + ["a CUDA graph"] * bool(self._replay_graph)
        if modes:
            seconds = time.perf_counter() - start_time
            log(f"The training step is {' and '.join(modes)}. That took {seconds:.1f} s.")
        else:
            self._static_chunks = []

    def run_step(self, batch: Batch, step: int, learning_rate: float) -> Tensor:
        """Train on `batch`, which is on the host. Return [loss, gradient norm], on the device."""
        self._rates.learning_rate.fill_(learning_rate)
        if self._components.average:
            self._rates.average_rate.fill_(self._components.average.compute_rate(step))
        self._apply_context_dropout(step)
        parts = self._split_batch(batch)
        if not self._fits_static_chunks(parts):
            return train_step(
                self._components, self._build_chunks(parts), self._rates, self._sample_ids(step)
            )
        self._load_static_tokens(parts)
        return self._replay_graph() if self._replay_graph else self._run_static_step(step)

    def _run_static_step(self, step: int = 0) -> Tensor:
        sampled_ids = self._sample_ids(step)
        return train_step(
            self._components, self._static_chunks, self._rates, sampled_ids, self._is_compiled
        )

    def reset_recurrent_state(self) -> None:
        for state in self._states:
            state.reset()

    def _apply_context_dropout(self, step: int) -> None:
        """Reset random columns. They depend only on the seed and `step`, not on chunks or ranks."""
        config = self._config
        if not config.model.copy_len:
            return
        draws = create_rng(config.seed, step, _CONTEXT_DROPOUT_STREAM).rand(config.train.batch_size)
        is_reset = draws < config.model.context_dropout
        for state, columns in zip(self._states, self._chunk_columns, strict=True):
            for index in np.flatnonzero(is_reset[columns.start : columns.stop]).tolist():
                state.select_columns(slice(index, index + 1)).reset()

    def gather_recurrent_state(self) -> dict[str, Any] | None:
        """Return the state of all the batch's columns on rank 0, and None on the other ranks."""
        states = [tree_map(Tensor.cpu, s.state_dict()) for s in self._states if self._has_columns]
        by_rank = self._components.distributed.gather_on_rank_zero(states)
        states = [state for rank_states in by_rank for state in rank_states]
        return tree_map(lambda *parts: torch.cat(parts), *states) if states else None

    def load_recurrent_state(self, saved: dict[str, Any]) -> None:
        for state, columns in zip(self._states, self._chunk_columns, strict=True):
            state.load_state_dict(saved, slice(columns.start, columns.stop))

    def _wrap_data_parallel(self) -> None:
        """Run the first backward pass too, after which DDP rebuilds its gradient buckets.

        The buckets set the order of a sum over three or more ranks, and so its rounding. Otherwise
        a resumed run's first step would differ from that of an uninterrupted run.
        """
        model, distributed = self._components.model, self._components.distributed
        parallel_model = wrap_data_parallel(model, model.get_sparse_parameters(), distributed)
        self._components = self._components._replace(parallel_model=parallel_model)
        rng_state = get_rng_state(self._device)
        ids = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        output, _ = parallel_model(
            ids, model.init_state(1, self._config.train_context, max_slot_count=0)
        )
        output.compute_token_losses(ids, sampled_ids=self._sample_ids(0)).sum().backward()
        model.zero_grad()
        set_rng_state(rng_state, self._device)

    def _sample_ids(self, step: int) -> Tensor | None:
        """The sampled softmax's negatives, which all chunks and ranks share in a step."""
        sampler = self._components.model.head.sampler
        if sampler is None:
            return None
        return copy_to_device(sampler.sample_ids((self._config.seed, step)), self._device)

    def _split_batch(self, batch: Batch) -> list[Batch]:
        return [batch.select_columns(columns) for columns in self._chunk_columns]

    def _build_chunks(self, parts: list[Batch]) -> list[Chunk]:
        clusters, chunks = self._components.model.clusters, []
        for (inputs, targets), state in zip(parts, self._states, strict=True):
            weight = len(targets) / self._config.train.batch_size if self._has_columns else 0.0
            device_ids = [copy_to_device(ids, self._device) for ids in (inputs, targets)]
            capacities = clusters.compute_capacities(inputs), clusters.compute_capacities(targets)
            chunks.append(Chunk(device_ids[0], device_ids[1], *capacities, state, weight))
        return chunks

    def _find_capture_obstacle(self) -> str | None:
        if self._components.parallel_model:
            return "a step on several devices"
        if self._components.model.head.sampler:
            return "the varying shapes of model.sample_softmax"
        if not self._components.optimizer.is_capturable:
            return f"optimizer.kind={self._config.optimizer.kind}"
        return None

    def _compile_static_step(self, log: Callable[[str], None]) -> None:
        log("Compiling the training step. train.compile=false skips this.")
        # Without collectives, so that a failure on one rank cannot block the others.
        components = self._components._replace(parallel_model=None)
        with (
            self._run_without_updates("Compilation", "uncompiled", log),
            torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT),
        ):
            train_step(components, self._static_chunks, self._rates, self._sample_ids(0), True)
            self._is_compiled = True

    def _allocate_static_chunks(self, batches: BatchIterator) -> None:
        """Size the buffers for full batches, and the clusters for the largest of a sample."""
        context = self._config.train_context
        indices = range(0, len(batches), math.ceil(len(batches) / _CAPACITY_SAMPLE_COUNT))
        samples = [
            self._split_batch(batch)
            for batch in map(batches.get_batch, indices)
            if batch.targets.shape[1] == context.bptt == batch.inputs.shape[1] - context.ext_len
        ]
        if not samples:
            return
        host_ids = _list_token_tensors(samples[0])
        self._static_tokens = torch.cat([ids.flatten() for ids in host_ids]).to(self._device)
        flat_views = self._static_tokens.split([ids.numel() for ids in host_ids])
        views = (view.view(ids.shape) for view, ids in zip(flat_views, host_ids, strict=True))
        self._static_chunks = [
            chunk._replace(
                input_ids=next(views),
                targets=next(views),
                input_capacities=self._estimate_capacities([part.inputs for part in parts]),
                target_capacities=self._estimate_capacities([part.targets for part in parts]),
            )
            for chunk, *parts in zip(self._build_chunks(samples[0]), *samples, strict=True)
        ]

    def _estimate_capacities(self, samples: list[Tensor]) -> Capacities:
        counts = np.max([self._components.model.clusters.count_tokens(ids) for ids in samples], 0)
        capacities = (counts * _CAPACITY_MARGIN // ALIGNMENT + 1).astype(int) * ALIGNMENT
        return tuple(capacities.clip(max=samples[0].numel()).tolist())

    def _fits_static_chunks(self, parts: list[Batch]) -> bool:
        count_tokens = self._components.model.clusters.count_tokens
        return bool(self._static_chunks) and all(
            ids.shape == buffer.shape and all(map(int.__le__, count_tokens(ids), capacities))
            for part, chunk in zip(parts, self._static_chunks, strict=True)
            for ids, buffer, capacities in (
                (part.inputs, chunk.input_ids, chunk.input_capacities),
                (part.targets, chunk.targets, chunk.target_capacities),
            )
        )

    def _load_static_tokens(self, parts: list[Batch]) -> None:
        tokens = torch.cat([ids.flatten() for ids in _list_token_tensors(parts)])
        # From pageable memory, the copy would wait for the previous step.
        tokens = tokens.pin_memory() if self._static_tokens.is_cuda else tokens
        self._static_tokens.copy_(tokens, non_blocking=self._static_tokens.is_cuda)

    @contextmanager
    def _run_without_updates(
        self, activity: str, fallback: str, log: Callable[[str], None]
    ) -> Iterator[None]:
        """Let the body run steps that leave no trace. If it fails, log why and continue.

        A NaN loss scale makes the optimizer skip its update, so the weights need no copy.
        """
        precision, rng_state = self._components.precision, get_rng_state(self._device)
        tensors = [precision.scale, precision.steps_at_scale]
        tensors += tree_leaves([state.state_dict() for state in self._states])
        copies = [tensor.clone() for tensor in tensors]
        precision.scale.fill_(math.nan)
        self._rates.average_rate.zero_()
        try:
            yield
        except Exception as error:  # the compiler and the driver can fail in any way
            log(f"{activity} failed, so training continues {fallback}. {_describe_error(error)}")
        finally:
            self._components.model.zero_grad()
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy)
            set_rng_state(rng_state, self._device)


def _describe_error(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # the compiler wraps its backend's error
    return f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0]


def _list_token_tensors(parts: list[Batch]) -> list[Tensor]:
    return [ids for part in parts for ids in (part.inputs, part.targets)]
