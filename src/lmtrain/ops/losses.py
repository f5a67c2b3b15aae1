"""An output layer and its cross-entropy, over the whole vocabulary or a sample of it.

`hidden` is [tokens, width], `weight` is [words, width], and `bias` is [words].
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from lmtrain.ops import dispatch
from lmtrain.ops.linear import align_dims, multiply_matrices, pad_rows

_VOCABULARY_ALIGNMENT = 64
_BLOCK_ELEMENT_COUNT = 1 << 21
_BLOCK_ALIGNMENT = 256
_LOG2_E = math.log2(math.e)
# The CPU kernel does not shift the logits, so beyond this |log Z| it would overflow in fp32.
_MAX_LOG_NORMALIZER = 60.0


def compute_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """Return each token's loss."""
    if not len(hidden):
        weight, bias = weight[:1], bias[:1]  # enough to give both a gradient of zero
    elif dtype := dispatch.get_cpu_kernel_dtype(hidden):
        tensors = (hidden, weight, bias)
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        # In inference, the number of tokens is arbitrary.
        rows, ids = (hidden, targets) if needs_grad else (pad_rows(hidden), pad_rows(targets))
        with torch.autocast("cpu", enabled=False):
            losses: Tensor
            losses, log_normalizers = _CpuCrossEntropy.apply(  # type: ignore[no-untyped-call]
                rows.float(), weight, bias, ids, needs_grad, dtype
            )
        if log_normalizers.abs().max() < _MAX_LOG_NORMALIZER:
            return losses[: len(targets)]
    return compute_reference_cross_entropy(hidden, weight, bias, targets)


def compute_reference_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
) -> Tensor:
    if dispatch.should_align_sizes(hidden):
        hidden = align_dims(hidden, -1)
        weight = align_dims(align_dims(weight, -1), -2, multiple=_VOCABULARY_ALIGNMENT)
        bias = align_dims(bias, -1, multiple=_VOCABULARY_ALIGNMENT, value=-torch.inf)
    if not torch.compiler.is_compiling():
        logits = F.linear(hidden, weight, bias).to(bias.dtype)  # back to fp32 under autocast
        return F.cross_entropy(logits, targets, reduction="none")
    logits = F.linear(hidden, weight).to(bias.dtype) + bias
    # Unlike that of gather, a comparison's backward pass fuses with that of logsumexp.
    is_target = torch.arange(len(weight), device=targets.device) == targets[:, None]
    return logits.logsumexp(-1) - torch.where(is_target, logits, 0).sum(-1)


def compute_sampled_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, negative_ids: Tensor
) -> Tensor:
    """Return each token's loss against the rows `negative_ids`, excluding its own target."""
    # index_select, because the backward pass of advanced indexing is not deterministic.
    target_logits = (hidden * weight.index_select(0, targets)).sum(1) + bias.index_select(
        0, targets
    )
    padded_ids = pad_rows(negative_ids)
    logits = F.linear(hidden, weight.index_select(0, padded_ids), bias.index_select(0, padded_ids))
    is_excluded = targets[:, None] == padded_ids
    is_excluded[:, len(negative_ids) :] = True
    logits = logits.masked_fill_(is_excluded, -torch.inf).to(target_logits.dtype)
    return -torch.cat([target_logits[:, None], logits], dim=1).log_softmax(1)[:, 0]


def _split_into_blocks(weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each block's words, the tokens with a target in it, and those targets' flat indices."""
    word_count, width = weight.shape
    block_size = _BLOCK_ELEMENT_COUNT // max(len(targets), width)
    block_size = max(1, block_size // _BLOCK_ALIGNMENT) * _BLOCK_ALIGNMENT
    first_words, ids = range(0, word_count, block_size), targets.numpy()
    order = ids.argsort()
    ends = ids[order].searchsorted([first + block_size for first in first_words]).tolist()
    for first, start, end in zip(first_words, [0, *ends], ends, strict=False):
        tokens = order[start:end]
        indices = tokens * min(block_size, word_count - first) + ids[tokens] - first
        yield slice(first, first + block_size), torch.from_numpy(tokens), torch.from_numpy(indices)


class _CpuCrossEntropy(torch.autograd.Function):
    """Processes the vocabulary in blocks that fit in the CPU's cache.

    Let E[token, word] = exp(logit), Z be its sum over all words, and R the sum over all but the
    target. The loss is log(1 + R / E[target]), and its gradient in the logits is E / Z, with -R in
    place of E[target]. The division by Z is applied to the small operand of each product, so E is
    written once. Excluding the target from R preserves the precision of a confident token's loss
    and gradient. The products and E have the matmul dtype.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        needs_grad: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """Return the losses and log Z."""
        # exp2 takes a third of the time of exp.
        base2_hidden, base2_bias = (hidden * _LOG2_E).to(dtype), (bias * _LOG2_E).to(dtype)
        blocks = list(_split_into_blocks(weight, targets))
        negative_sums, exponentials = hidden.new_zeros(len(hidden)), []
        hidden_grad = torch.zeros_like(hidden)
        for words, _, target_indices in blocks:
            rows = weight[words].to(dtype)
            block = multiply_matrices(base2_hidden, rows.T, base2_bias[words]).exp2_()
            block.view(-1).index_fill_(0, target_indices, 0)
            negative_sums += block.sum(1)
            if needs_grad:
                hidden_grad += multiply_matrices(block, rows)  # while both are in the cache
                exponentials.append(block)

        target_rows = weight.index_select(0, targets)
        target_logits = torch.linalg.vecdot(hidden, target_rows) + bias[targets]
        losses = F.softplus(negative_sums.log() - target_logits)
        log_normalizers = target_logits + losses
        if needs_grad:
            target_entries = -negative_sums.to(dtype)
            for block, (_, tokens, target_indices) in zip(exponentials, blocks, strict=True):
                block.view(-1).index_copy_(0, target_indices, target_entries[tokens])
            hidden_grad.addcmul_(target_rows, negative_sums[:, None], value=-1)
            normalizers = negative_sums + target_logits.exp()
            ctx.save_for_backward(hidden, hidden_grad, normalizers, *exponentials)
            ctx.word_count = len(weight)
        ctx.mark_non_differentiable(log_normalizers)
        return losses, log_normalizers

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, hidden_grad, normalizers, *exponentials = ctx.saved_tensors
        dtype, scale = exponentials[0].dtype, (loss_grad / normalizers)[:, None]
        # With the extra column, the product for the weight's gradient also gives the bias's.
        scaled_hidden = torch.cat([hidden * scale, scale], dim=1).to(dtype)
        weight_grad = hidden.new_empty(ctx.word_count, hidden.shape[1])
        bias_grad, start = hidden.new_empty(ctx.word_count), 0
        for block in exponentials:
            grads = multiply_matrices(block.T, scaled_hidden)
            words = slice(start, start + len(grads))
            weight_grad[words], bias_grad[words], start = grads[:, :-1], grads[:, -1], words.stop
        return hidden_grad * scale, weight_grad, bias_grad, None, None, None
