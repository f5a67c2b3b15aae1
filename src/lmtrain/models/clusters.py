"""The division of the vocabulary into clusters by frequency, and the routing of tokens to them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmtrain.config.schema import ModelConfig
from lmtrain.errors import InputError
from lmtrain.ops.linear import round_row_count

Capacities = tuple[int, ...]
"""For each cluster, the number of slots that it processes: at least its number of tokens."""


class Routing(NamedTuple):
    """Tokens grouped by cluster. Unused slots repeat a token, and their results are discarded."""

    token_indices: list[Tensor]  # for each cluster, [capacity]
    row_indices: list[Tensor]  # for each cluster, [capacity]: rows of its table
    slot_indices: Tensor  # [tokens]: each token's index in the concatenated slots

    def restore_token_order(self, results: list[Tensor]) -> Tensor:
        """Map each cluster's [capacity, ...] to [tokens, ...]."""
        return torch.cat(results).index_select(0, self.slot_indices)


class Clusters:
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        if config.cutoffs and config.cutoffs[-1] >= vocab_size:
            raise InputError(
                f"model.cutoffs must be below the vocabulary size, {vocab_size}, got "
                f"{config.cutoffs}. Set model.cutoffs=[] for a full softmax"
            )
        self.vocab_size = vocab_size
        self.starts = [0, *config.cutoffs]
        self.sizes = [end - start for start, end in pairwise([*self.starts, vocab_size])]
        self.widths = [config.d_embed // config.div_val**index for index in range(len(self))]

    def __len__(self) -> int:
        return len(self.starts)

    def count_tokens(self, ids: Tensor) -> list[int]:
        """Return the number of `ids` in each cluster. `ids` on a GPU cause a synchronization."""
        host_ids = ids.numpy(force=True)
        tail_counts = [int(np.count_nonzero(host_ids >= start)) for start in self.starts[1:]]
        return [count - rest for count, rest in pairwise([host_ids.size, *tail_counts, 0])]

    def compute_capacities(self, ids: Tensor) -> Capacities:
        return tuple(map(round_row_count, self.count_tokens(ids)))

    def route_tokens(self, ids: Tensor, capacities: Capacities | None) -> Routing:
        """Group the flat `ids` by cluster. Given `capacities`, all shapes are static."""
        capacities = capacities or self.compute_capacities(ids)
        is_in_tail = torch.stack([ids >= start for start in (*self.starts, self.vocab_size)])
        is_member = is_in_tail[:-1] != is_in_tail[1:]
        slot_indices, offset = ids, 0
        for members, ranks, capacity in zip(
            is_member, is_member.cumsum(1), capacities, strict=True
        ):
            slot_indices = torch.where(members, ranks + (offset - 1), slot_indices)
            offset += capacity
        all_indices = torch.arange(len(ids), device=ids.device)
        by_slot = ids.new_zeros(offset).scatter_(0, slot_indices, all_indices)
        # Repeating a token of the same cluster adds no row to a sparse gradient.
        token_indices = [torch.maximum(part, part[:1]) for part in by_slot.split(capacities)]
        row_indices = [
            (ids.index_select(0, indices) - start).clamp(0, size - 1)
            for indices, start, size in zip(token_indices, self.starts, self.sizes, strict=True)
        ]
        return Routing(token_indices, row_indices, slot_indices)
