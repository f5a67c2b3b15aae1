"""Causal attention, with relative position scores and rotary encoding.

Shapes use H for heads, B for the batch, L for queries, K for keys and E for the head size. The
queries are at the last L key positions.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from lmtrain.ops import dispatch
from lmtrain.ops.dropout import dropout
from lmtrain.ops.linear import ALIGNMENT, align_dims, linear, multiply_transposed

_MAX_SCORES_IN_CPU_CACHE = 1 << 20


class FlashMask(NamedTuple):
    """The causal mask for FlashAttention, which takes sequence boundaries instead of a tensor."""

    query_offsets: Tensor | None = None  # None if no key is empty
    key_offsets: Tensor | None = None


AttentionMask = Tensor | FlashMask
"""A tensor is [L, K] or [B, L, K], with 0 for a visible key and -inf otherwise."""


class DistanceScores(NamedTuple):
    """query · vector + bias, for the distances K down to 0."""

    query: Tensor  # [H, B, L, E]
    vectors: Tensor  # [H, K + 1, E]
    biases: Tensor | None = None  # [H, K + 1]

    def select_heads(self, heads: slice) -> "DistanceScores":
        biases = None if self.biases is None else self.biases[heads]
        return DistanceScores(self.query[heads], self.vectors[heads], biases)

    def compute_by_key(self) -> Tensor:
        """Return [H, B, L, K], from one product per head for the whole batch."""
        rows, vectors, biases = self.query.flatten(1, 2), self.vectors, self.biases
        key_count = vectors.shape[1] - 1
        if dispatch.should_align_sizes(rows):
            # Padding at the start only adds distances that no key has.
            padding = -vectors.shape[1] % ALIGNMENT
            vectors = F.pad(vectors, (0, 0, padding, 0))
            biases = None if biases is None else F.pad(biases, (padding, 0))
        scores = linear(rows, vectors[0]) if len(rows) == 1 else multiply_transposed(rows, vectors)
        if biases is not None:
            scores = scores + biases.to(scores.dtype)[:, None]
        scores = shift_distances_to_keys(scores.view(*self.query.shape[:3], -1))
        return scores[..., -key_count:] if scores.shape[-1] > key_count else scores


def shift_distances_to_keys(scores: Tensor) -> Tensor:
    """Map [..., L, K + 1] scores for the distances K down to 0 to [..., L, K] scores by key.

    A view with rows one element shorter shifts each row by one. The entries of keys after the
    query are invalid, and must be masked.
    """
    query_count, key_count = scores.shape[-2], scores.shape[-1] - 1
    return scores.flatten(-2)[..., query_count:].view(*scores.shape[:-2], query_count, key_count)


def build_causal_mask(
    hidden: Tensor, key_count: int, window: int | None = None, empty_counts: Tensor | None = None
) -> Tensor:
    """Return the mask for the queries of `hidden`, [B, L, width].

    A query sees `window` keys, including its own. Each column's first `empty_counts` are hidden.
    """
    query_count, dtype = hidden.shape[1], dispatch.get_matmul_dtype(hidden)
    if query_count == 1 and not window and empty_counts is None:
        return hidden.new_zeros(1, key_count, dtype=dtype)
    positions = torch.arange(key_count, device=hidden.device)
    distances = positions[key_count - query_count :, None] - positions
    is_hidden = (distances < 0) | (distances >= (window or key_count))
    if empty_counts is not None:
        is_hidden = is_hidden | (positions < empty_counts[:, None, None])
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)


def build_flash_mask(
    head_count: int, query_count: int, key_count: int, empty_counts: Tensor | None
) -> FlashMask:
    """Each column of each head is two sequences: its empty keys with no query, then the rest."""
    if empty_counts is None:
        return FlashMask()
    skipped_counts = F.pad(empty_counts.repeat(head_count), (0, 1))
    starts = torch.arange(len(skipped_counts), device=empty_counts.device)[:, None]
    query_offsets = (starts * query_count).expand(-1, 2)
    key_offsets = starts * key_count + F.pad(skipped_counts[:, None], (1, 0))
    return FlashMask(*(offsets.flatten()[:-1].int() for offsets in (query_offsets, key_offsets)))


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    dropout_rate: float,
    distance_scores: DistanceScores | None = None,
) -> Tensor:
    """Compute softmax(query · key + mask + distance scores) · value. The caller scales `query`.

    `query`, `key` and `value` are [H, B, positions, E]. With a mask that is the same for all
    columns and no `distance_scores`, they may be [B, H, positions, E].
    """
    if isinstance(mask, Tensor) and dispatch.should_use_cpu_kernel(query):
        return _compute_cpu_attention(query, key, value, mask, dropout_rate, distance_scores)
    head_size = value.shape[-1]
    # The fused kernels reject other head sizes.
    query, key, value = (align_dims(tensor.to(value.dtype), -1) for tensor in (query, key, value))
    if isinstance(mask, FlashMask):
        outputs = _compute_flash_attention(query, key, value, mask, dropout_rate)
    else:
        bias = mask if distance_scores is None else distance_scores.compute_by_key() + mask
        bias = bias[None] if bias.ndim == 3 else bias
        outputs = F.scaled_dot_product_attention(query, key, value, bias, dropout_rate, scale=1.0)
    return outputs[..., :head_size] if outputs.shape[-1] > head_size else outputs


def _compute_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: FlashMask, dropout_rate: float
) -> Tensor:
    """These ops align the causal mask to the last key; the public function aligns to the first."""
    if mask.key_offsets is None:
        attend = torch.ops.aten._scaled_dot_product_flash_attention
        return cast(Tensor, attend(query, key, value, dropout_rate, True, scale=1.0)[0])
    packed = (tensor.reshape(-1, 1, query.shape[-1]) for tensor in (query, key, value))
    outputs: Tensor = torch.ops.aten._flash_attention_forward(
        *packed, *mask, query.shape[2], key.shape[2], dropout_rate, True, False, scale=1.0
    )[0]
    return outputs.view(query.shape)


def _compute_cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    dropout_rate: float,
    distance_scores: DistanceScores | None,
) -> Tensor:
    head_count, batch_size, query_count, _ = query.shape
    is_large = head_count * batch_size * query_count * key.shape[2] > _MAX_SCORES_IN_CPU_CACHE
    if distance_scores and is_large and head_count > 1 and not torch.is_grad_enabled():
        by_head = [
            _compute_cpu_attention(
                query[h], key[h], value[h], mask, dropout_rate, distance_scores.select_heads(h)
            )
            for h in (slice(head, head + 1) for head in range(head_count))
        ]
        return torch.cat(by_head)
    bias = distance_scores.compute_by_key() + mask if distance_scores else mask
    # torch's fused CPU kernel supports neither dropout nor a bias gradient, and is slow in bf16.
    # With a bias as large as the scores, it gains only for a single query.
    is_unsupported = dropout_rate or bias.requires_grad or query.dtype == torch.bfloat16
    if not (is_unsupported or (distance_scores and query_count > 1)):
        bias = bias[None] if bias.ndim == 3 else bias
        return F.scaled_dot_product_attention(query, key, value, bias, scale=1.0)
    left, right = query.flatten(0, 1), key.flatten(0, 1).mT
    if distance_scores:
        scores = bias.flatten(0, 1).baddbmm_(left, right)
    else:
        scores = (left @ right).add_(bias.repeat(head_count, 1, 1) if bias.ndim == 3 else bias)
    outputs: Tensor = dropout(scores.softmax(-1), dropout_rate) @ value.flatten(0, 1)
    return outputs.view(query.shape)


def build_rotations(sinusoids: Tensor) -> Tensor:
    """Map [positions, E] of sines then cosines to [positions, 2, E], for `rotate_vectors`."""
    sines, cosines = sinusoids.chunk(2, dim=1)
    return torch.cat([cosines, cosines, -sines, sines], dim=1).view(len(sinusoids), 2, -1)


def rotate_vectors(vectors: Tensor, rotations: Tensor) -> Tensor:
    """Rotate `vectors`, [..., positions, E], in pairs of elements that are E / 2 apart."""
    cosines, sines = rotations.to(vectors.dtype).unbind(1)
    if not (vectors.requires_grad and dispatch.should_use_cpu_kernel(vectors)):
        return _rotate_pairs(vectors, cosines, sines)
    outputs: Tensor = _CpuRotation.apply(vectors, cosines, sines)  # type: ignore[no-untyped-call]
    return outputs


def _rotate_pairs(vectors: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    return torch.addcmul(vectors * cosines, vectors.roll(vectors.shape[-1] // 2, -1), sines)


class _CpuRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        ctx.save_for_backward(cosines, sines)
        return _rotate_pairs(vectors, cosines, sines)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cosines, sines = ctx.saved_tensors
        # The keys' gradient is transposed, which would select torch's unvectorized loops.
        return _rotate_pairs(grad.contiguous(), cosines, -sines), None, None
