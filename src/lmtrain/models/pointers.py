"""Pointers: the copy head and the neural cache, which predict a word by attending to recent ones.

A pointer's history holds inputs only, so no target can affect a prediction.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmtrain.config.schema import ModelConfig
from lmtrain.models.initialization import create_linear
from lmtrain.models.state import EMPTY_ID, PointerHistory, get_last_slots
from lmtrain.ops.pointer_attention import PointerAttention

# Added to distances, so that the nearest few words get a similar recency bonus.
_DISTANCE_OFFSET = 8


class Mixture(NamedTuple):
    """probability = softmax_weight * softmax probability + pointer_probs"""

    softmax_weight: Tensor
    pointer_probs: Tensor

    def compose_with(self, outer: "Mixture") -> "Mixture":
        """Return the mixture in which `outer` takes this one as its softmax."""
        weight = outer.softmax_weight
        return Mixture(
            self.softmax_weight * weight, self.pointer_probs * weight + outer.pointer_probs
        )

    def scale_pointer(self, weight: float | Tensor) -> "Mixture":
        """Multiply the pointer's probability mass by `weight`, and give the rest to the softmax."""
        return Mixture(1 - weight * (1 - self.softmax_weight), weight * self.pointer_probs)

    def mix_log_probs(self, softmax_log_probs: Tensor) -> Tensor:
        minimum = torch.finfo(softmax_log_probs.dtype).tiny  # log has no gradient at 0
        log_weight, pointer_log_probs = (tensor.clamp(min=minimum).log() for tensor in self)
        # The clamped value would cap the loss, which would hide divergence.
        pointer_log_probs = pointer_log_probs.masked_fill(self.pointer_probs == 0, -math.inf)
        return torch.logaddexp(log_weight + softmax_log_probs, pointer_log_probs)


class PointerFeatures(NamedTuple):
    query: Tensor  # [batch, length, width]
    key_starts: Tensor  # [batch, length, width]: the part of a key from before its word is read
    key_ends: Tensor | None  # the part from after its word is read
    sentinel_scores: Tensor  # [batch, length]


class Pointer(ABC):
    size: int
    """The number of latest inputs that it attends to."""
    excluded_count = 0
    """The number of latest words that it cannot predict, wherever else they occur."""

    @abstractmethod
    def compute_features(self, hidden: Tensor) -> PointerFeatures: ...

    @abstractmethod
    def compute_distance_bias(self, distances: Tensor) -> Tensor: ...

    def build_mixture(self, sentinel_probs: Tensor, pointer_probs: Tensor) -> Mixture:
        return Mixture(sentinel_probs, pointer_probs)

    def build_attention(
        self, hidden: Tensor, input_ids: Tensor, history: PointerHistory, has_empty_slots: bool
    ) -> tuple[PointerAttention, PointerHistory]:
        """Return the attention from `hidden` to the recent words, and the updated history."""
        query, new_keys, key_ends, sentinel_scores = self.compute_features(hidden)
        if key_ends is not None:
            new_keys = new_keys + F.pad(key_ends[:, 1:], (0, 0, 0, 1))
        keys = new_keys
        if history.keys.shape[1]:
            old_keys, last_key = history.keys.to(keys.dtype).tensor_split([-1], dim=1)
            last_key = last_key if key_ends is None else last_key + key_ends[:, :1]
            new_keys = torch.cat([last_key, new_keys], 1)
            keys = torch.cat([old_keys, new_keys], 1)
        ids = torch.cat([history.ids, input_ids], 1)
        positions = torch.arange(ids.shape[1], device=ids.device)
        distances = positions[-hidden.shape[1] :, None] - 1 - positions
        bias = self.compute_distance_bias(distances.clamp(min=0).to(hidden.dtype))
        bias = bias.masked_fill((distances < 0) | (distances >= self.size), -math.inf)
        is_empty = ids[:, :-1] == EMPTY_ID if has_empty_slots else None
        excluded_ids = None
        if count := self.excluded_count:
            padded_ids = F.pad(ids, (count - 1, 0), value=EMPTY_ID)
            excluded_ids = padded_ids.unfold(1, count, 1)[:, -hidden.shape[1] :]
        masks = is_empty, excluded_ids
        return (
            PointerAttention(query, keys, new_keys, bias, sentinel_scores, ids[:, 1:], *masks),
            PointerHistory(*(get_last_slots(t, self.size + 1) for t in (keys.detach(), ids))),
        )

    def mix_at_targets(self, attention: PointerAttention, targets: Tensor) -> Mixture:
        """Return tensors of [batch, length]."""
        return self.build_mixture(*attention.compute_target_probs(targets))

    def mix_over_vocabulary(self, attention: PointerAttention, vocab_size: int) -> Mixture:
        """Return tensors that broadcast to [batch, length, vocab_size]."""
        sentinel_probs, probs = attention.compute_probs()
        ids = attention.word_ids.clamp(min=0)[:, None].expand_as(probs)
        by_word = probs.new_zeros(*probs.shape[:2], vocab_size).scatter_add_(2, ids, probs)
        return self.build_mixture(sentinel_probs[..., None], by_word)


class CopyHead(Pointer, nn.Module):
    """A learned pointer whose sentinel competes with the words (Merity et al., 2017).

    A word's key starts as the preceding query, so similar contexts match from initialization.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size, self.width = config.copy_len, max(1, config.d_model // 2)
        # Training text has too few loops to teach that a repetition need not continue.
        self.excluded_count = min(config.copy_exclude, self.size)
        self.softmax_loss_weight = config.softmax_loss_weight
        self.query = create_linear(config, config.d_model, self.width, bias=False)
        self.key = create_linear(config, config.d_model, self.width, bias=False)
        self.sentinel = nn.Parameter(torch.zeros(config.d_model))
        self.sentinel_bias = nn.Parameter(torch.tensor(5.0))
        self.sharpness = nn.Parameter(torch.tensor(0.7))
        self.recency = nn.Parameter(torch.tensor(0.5))

    def compute_features(self, hidden: Tensor) -> PointerFeatures:
        query, key_ends = self.query(hidden), self.key(hidden)
        sentinel_scores = (hidden * self.sentinel).sum(-1) + self.sentinel_bias
        scale = self.sharpness * self.width**-0.5
        return PointerFeatures(query * scale, query, key_ends, sentinel_scores)

    def compute_distance_bias(self, distances: Tensor) -> Tensor:
        return (distances + _DISTANCE_OFFSET).log() * -self.recency


@dataclass(unsafe_hash=True)
class NeuralCache(Pointer):
    """Attends to the words that followed similar states (Grave et al., 2017). Not trained."""

    size: int
    sharpness: float
    weight: float

    def __str__(self) -> str:
        return f"a cache of {self.size:,}"

    def to_record(self) -> dict[str, float]:
        return {f"cache_{name}": value for name, value in asdict(self).items()}

    def compute_features(self, hidden: Tensor) -> PointerFeatures:
        directions = F.normalize(hidden, dim=-1)
        # So far below any word's score that it matters only while the history is empty.
        sentinel_scores = hidden.new_full(hidden.shape[:2], -self.sharpness - 30)
        return PointerFeatures(directions * self.sharpness, directions, None, sentinel_scores)

    def compute_distance_bias(self, distances: Tensor) -> Tensor:
        return torch.zeros_like(distances)

    def build_mixture(self, sentinel_probs: Tensor, pointer_probs: Tensor) -> Mixture:
        return Mixture(sentinel_probs, pointer_probs).scale_pointer(self.weight)
