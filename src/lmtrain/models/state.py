"""What a model carries from one forward pass to the next.

Tensors are [batch, slots, ...], with the latest position in the last slot.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from lmtrain.config.schema import ContextConfig

if TYPE_CHECKING:
    from lmtrain.models.pointers import NeuralCache

EMPTY_ID = -1


class PointerHistory(NamedTuple):
    """The latest inputs. The word in slot i + 1 is scored with the key in slot i."""

    keys: Tensor  # [batch, slots, width]
    ids: Tensor  # [batch, slots]; EMPTY_ID marks an empty slot


@dataclass(frozen=True)
class RecurrentState:
    """The state between segments.

    A forward pass returns a new state and keeps as many slots as the context allows. A state that
    was preallocated with that many therefore never changes shape, and `copy_from` updates it in
    place. One with fewer slots grows, and needs no mask while `has_empty_slots` is false.
    """

    context: ContextConfig
    neural_cache: "NeuralCache | None"
    layer_memory: list[Tensor]
    """For each layer, its inputs, [batch, slots, d_model], or their keys and values,
    [batch, slots, 2, n_head, d_head]."""
    valid_length: Tensor
    """[batch]: the number of filled slots in each column of `layer_memory`."""
    histories: list[PointerHistory]
    """The copy head's, then the neural cache's."""
    has_empty_slots: bool

    def reset(self) -> None:
        """Mark every slot as empty, in place. After `select_columns`, only those columns' slots."""
        if not self.has_empty_slots:
            raise ValueError("only a preallocated state can be reset: this one is never masked")
        self.valid_length.zero_()
        for history in self.histories:
            history.ids.fill_(EMPTY_ID)

    def copy_from(self, source: Self) -> None:
        """Overwrite the last slots with those of `source`, replacing non-finite values by 0."""
        max_length = self.layer_memory[0].shape[1] if self.layer_memory else 0
        torch.clamp(
            source.valid_length.to(self.valid_length), max=max_length, out=self.valid_length
        )
        for buffer, values in zip(
            self._list_slot_tensors(), source._list_slot_tensors(), strict=True
        ):
            slot_count = min(buffer.shape[1], values.shape[1])
            buffer, values = get_last_slots(buffer, slot_count), get_last_slots(values, slot_count)
            # An overflow would otherwise propagate to every later step.
            torch.nan_to_num(values.to(buffer), 0.0, 0.0, 0.0, out=buffer)

    def drop_empty_slots(self) -> Self:
        """Return a view without the slots that are empty in every column. Reads from the device."""
        if not self.has_empty_slots:
            return self
        lengths = [self.valid_length, *((ids != EMPTY_ID).sum(1) for _, ids in self.histories)]
        minima, maxima = (bound.tolist() for bound in torch.stack(lengths).aminmax(dim=1))
        return replace(
            self,
            layer_memory=[get_last_slots(memory, maxima[0]) for memory in self.layer_memory],
            histories=[
                PointerHistory(get_last_slots(keys, slot_count), get_last_slots(ids, slot_count))
                for (keys, ids), slot_count in zip(self.histories, maxima[1:], strict=True)
            ],
            has_empty_slots=minima != maxima,
        )

    def select_columns(self, columns: slice) -> Self:
        return replace(
            self,
            layer_memory=[memory[columns] for memory in self.layer_memory],
            valid_length=self.valid_length[columns],
            histories=[PointerHistory(keys[columns], ids[columns]) for keys, ids in self.histories],
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "layer_memory": self.layer_memory,
            "valid_length": self.valid_length,
            "histories": [history._asdict() for history in self.histories],
        }

    def load_state_dict(self, saved: dict[str, Any], columns: slice) -> None:
        """Load `columns` of `saved`, which may have another dtype or number of slots."""
        self.reset()
        histories = [PointerHistory(**history) for history in saved["histories"]]
        memory, valid_length = saved["layer_memory"], saved["valid_length"]
        source = replace(self, layer_memory=memory, valid_length=valid_length, histories=histories)
        self.copy_from(source.select_columns(columns))

    def _list_slot_tensors(self) -> list[Tensor]:
        return [*self.layer_memory, *(tensor for history in self.histories for tensor in history)]


def get_last_slots(tensor: Tensor, slot_count: int) -> Tensor:
    excess = tensor.shape[1] - slot_count
    return tensor[:, excess:] if excess > 0 else tensor


@dataclass
class LayerCache:
    """One layer's part of a `KeyValueCache`."""

    capacity: int
    length: int = 0
    key_values: Tensor | None = None
    distance_vectors: Tensor | None = None

    def append_positions(self, key_values: Tensor) -> Tensor:
        """Store `key_values`, [..., positions, d_head], and return those of all positions."""
        *leading_shape, position_count, head_size = key_values.shape
        if self.key_values is None:
            self.key_values = key_values.new_empty(*leading_shape, self.capacity, head_size)
        self.key_values.narrow(-2, self.length, position_count).copy_(key_values)
        self.length += position_count
        return self.key_values.narrow(-2, 0, self.length)


@dataclass
class KeyValueCache:
    """The state within a segment that is decoded a few tokens at a time."""

    layers: list[LayerCache] = field(default_factory=list)
    position_tables: tuple[Tensor, Tensor | None] | None = None

    @property
    def length(self) -> int:
        """The number of cached positions, including those of the memory."""
        return self.layers[0].length if self.layers else 0

    def get_layers(self, layer_count: int, capacity: int) -> list[LayerCache]:
        self.layers = self.layers or [LayerCache(capacity) for _ in range(layer_count)]
        return self.layers
