"""Attention whose output is a distribution over words: each key stands for one, or for none.

Shapes use B for the batch, L for the queries, K for the words and E for the key size.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from lmtrain.ops import dispatch
from lmtrain.ops.linear import multiply_transposed


class PointerAttention(NamedTuple):
    query: Tensor  # [B, L, E]
    keys: Tensor  # [B, K + 1, E]. The sentinel's score replaces that of the last key.
    new_keys: Tensor  # The source of the last rows of `keys`. The other rows have no gradient.
    bias: Tensor  # [L, K + 1]
    sentinel_scores: Tensor  # [B, L]
    word_ids: Tensor  # [B, K]
    is_empty: Tensor | None = None  # [B, K]. None if every slot holds a word.
    excluded_ids: Tensor | None = None  # [B, L, N]: the words that each query cannot attend to

    def select_last_query(self) -> "PointerAttention":
        return self._replace(
            query=self.query[:, -1:],
            bias=self.bias[-1:],
            sentinel_scores=self.sentinel_scores[:, -1:],
            excluded_ids=None if self.excluded_ids is None else self.excluded_ids[:, -1:],
        )

    def select_columns(self, columns: slice) -> "PointerAttention":
        tensors = self._asdict().items()
        return self._replace(**{k: t[columns] for k, t in tensors if t is not None and k != "bias"})

    def compute_probs(self) -> tuple[Tensor, Tensor]:
        """Return the probabilities of the sentinel, [B, L], and of each word, [B, L, K]."""
        sentinel_weights, weights, totals = self._compute_weights()
        return sentinel_weights / totals, weights / totals[..., None]

    def compute_target_probs(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities of the sentinel and of the words equal to `targets`, [B, L]."""
        dtype = dispatch.get_cpu_kernel_dtype(self.query)
        if dtype is None:
            sentinel_weights, weights, totals = self._compute_weights()
            is_target = self._compare_words(targets)
            return sentinel_weights / totals, torch.where(is_target, weights, 0).sum(-1) / totals
        operands = (tensor.to(dtype) for tensor in (self.query, self.keys.detach(), self.new_keys))
        index = _WordIndex(self.word_ids)
        excluded = [index.find_matches(ids)[1] for ids in self._list_excluded_ids()]
        masks, matches = (self.is_empty, excluded), index.find_matches(targets)
        with torch.autocast("cpu", enabled=False):
            probs: tuple[Tensor, Tensor] = _CpuTargetProbs.apply(  # type: ignore[no-untyped-call]
                *operands, self.bias, self.sentinel_scores, *masks, *matches
            )
        return probs

    def _list_excluded_ids(self) -> tuple[Tensor, ...]:
        return () if self.excluded_ids is None else self.excluded_ids.unbind(2)

    def _compare_words(self, ids: Tensor) -> Tensor:
        return self.word_ids[:, None] == ids[..., None]

    def _compute_weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the softmax's numerators and their sum. Compiled, it stores no probabilities."""
        scores = multiply_transposed(self.query, self.keys[:, :-1]) + self.bias[:, :-1]
        if self.is_empty is not None:
            scores = scores.masked_fill(self.is_empty[:, None], -torch.inf)
        for ids in self._list_excluded_ids():
            scores = scores.masked_fill(self._compare_words(ids), -torch.inf)
        maximum = self.sentinel_scores.detach()
        if scores.shape[-1]:
            maximum = torch.maximum(maximum, scores.detach().amax(-1))
        sentinel_weights = (self.sentinel_scores - maximum).exp()
        weights = (scores - maximum[..., None]).exp()
        return sentinel_weights, weights, weights.sum(-1) + sentinel_weights


class _WordIndex:
    """About 1% of the words equal a query's id, so sorting is faster than comparing all pairs."""

    def __init__(self, word_ids: Tensor) -> None:
        self._stride = word_ids.shape[1] + 1
        self._codes = np.sort((self._encode_ids(word_ids) + np.arange(self._stride - 1)).ravel())

    def find_matches(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat indices, in [B, L] and in [B, L, K + 1], where a word equals `ids`."""
        codes = self._encode_ids(ids).ravel()
        starts = self._codes.searchsorted(codes)
        counts = self._codes.searchsorted(codes + self._stride) - starts
        queries = np.arange(len(codes)).repeat(counts)
        offsets = starts - counts.cumsum() + counts
        matches = self._codes[np.arange(len(queries)) + offsets[queries]]
        score_indices = queries * self._stride + matches - codes[queries]
        return torch.from_numpy(queries), torch.from_numpy(score_indices)

    def _encode_ids(self, ids: Tensor) -> NDArray[np.int64]:
        codes: NDArray[np.int64] = ids.numpy() * len(ids) + np.arange(len(ids))[:, None]
        return codes * self._stride


class _CpuTargetProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys: Tensor,
        new_keys: Tensor,
        bias: Tensor,
        sentinel_scores: Tensor,
        is_empty: Tensor | None,
        excluded_indices: list[Tensor],
        query_indices: Tensor,
        score_indices: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.new_key_count = new_keys.shape[1]
        scores = torch.baddbmm(bias.to(query.dtype), query, keys.mT)
        if is_empty is not None:
            # Only the small tensor is filled, since masked_fill_ is slower than addition.
            row = scores.new_zeros(is_empty.shape).masked_fill_(is_empty, -torch.inf)
            scores[..., :-1] += row[:, None]
        for indices in excluded_indices:
            scores.view(-1).index_fill_(0, indices, -torch.inf)
        scores[..., -1] = sentinel_scores
        probs = scores.softmax(-1)
        match_probs = probs.view(-1).index_select(0, score_indices).float()
        sentinel_probs = probs[..., -1].to(torch.float32, copy=True)
        target_probs = torch.zeros_like(sentinel_probs)
        target_probs.view(-1).index_add_(0, query_indices, match_probs)
        matches = query_indices, score_indices
        ctx.save_for_backward(
            query, keys, probs, match_probs, sentinel_probs, target_probs, *matches
        )
        return sentinel_probs, target_probs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, sentinel_grad: Tensor, target_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, probs, match_probs, sentinel_probs, target_probs, *indices = ctx.saved_tensors
        query_indices, score_indices = indices
        mean_grad = sentinel_grad * sentinel_probs + target_grad * target_probs
        grad = probs * -mean_grad.to(probs.dtype)[..., None]
        match_grad = match_probs * (target_grad - mean_grad).view(-1).index_select(0, query_indices)
        grad.view(-1).index_copy_(0, score_indices, match_grad.to(grad.dtype))
        grad[..., -1] = 0
        new_key_grad = grad[..., -ctx.new_key_count :].mT @ query
        score_grad = sentinel_probs * (sentinel_grad - mean_grad)
        return grad @ keys, None, new_key_grad, grad.sum(0).float(), score_grad, *[None] * 4
