"""Dropout, with masks that are cheap to generate on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from lmtrain.ops import dispatch

_LEVEL_COUNT = 1 << 16
# Odd, so multiplication by it permutes the levels. The pairs (x, x * multiplier) are so uniform
# that the probability of dropping both elements is within 1e-4 of the squared rate.
_PERMUTATION_MULTIPLIER = 24063
_MIN_SIZE_FOR_SHARED_BITS = 1 << 15


def dropout(values: Tensor, rate: float) -> Tensor:
    """Compute `F.dropout(values, rate)`. The CPU kernel rounds `rate` to a multiple of 1/65536."""
    if rate == 0:
        return values
    if not dispatch.should_use_cpu_kernel(values):
        return F.dropout(values, rate)
    mask, scale = _generate_mask(values, rate)
    if values.itemsize > 2:
        return values * mask.mul_(scale)
    # A half-precision mask would round `scale`, which would bias the mean.
    return (values * mask).mul_(scale)


def relu_dropout(values: Tensor, rate: float) -> Tensor:
    """Compute `dropout(values.relu(), rate)`. In inference, it overwrites `values`."""
    if rate == 0 and not torch.is_grad_enabled():
        return values.relu_()
    if rate == 0 or not dispatch.should_use_cpu_kernel(values):
        return dropout(values.relu(), rate)
    outputs: Tensor = _ReluDropout.apply(values, rate)  # type: ignore[no-untyped-call]
    return outputs


class _ReluDropout(torch.autograd.Function):
    """The gradient is nonzero only where the output is positive, so no mask is saved."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, rate: float) -> Tensor:
        mask, ctx.scale = _generate_mask(values, rate)
        outputs = mask.mul_(values).mul_(ctx.scale).relu_()
        ctx.save_for_backward(outputs)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0).mul_(ctx.scale), None


def _generate_mask(values: Tensor, rate: float) -> tuple[Tensor, float]:
    """Return a mask of ones and zeros for `values`, and the scale that preserves the mean.

    The generator is single-threaded and dominates the cost, so a large mask uses each 16 random
    bits for two elements.
    """
    dropped_level_count, size = min(round(rate * _LEVEL_COUNT), _LEVEL_COUNT - 1), values.numel()
    use_count = 2 if size >= _MIN_SIZE_FOR_SHARED_BITS else 1
    random_bits = torch.empty(use_count, -(-size // (4 * use_count)), dtype=torch.int64)
    random_bits[0].random_(-(2**63), None)
    levels = random_bits.view(torch.int16)
    if use_count == 2:
        torch.mul(levels[0], _PERMUTATION_MULTIPLIER, out=levels[1])
    # Stays int16: torch vectorizes neither mixed-dtype comparisons nor products with booleans.
    mask = levels.view(-1)[:size].ge_(dropped_level_count - _LEVEL_COUNT // 2)
    scale = _LEVEL_COUNT / (_LEVEL_COUNT - dropped_level_count)
    return mask.view(values.shape).to(values.dtype), scale


class Dropout(nn.Module):
    def __init__(self, rate: float, per_segment: bool = False) -> None:
        """With `per_segment`, all positions of [..., positions, width] share one mask."""
        super().__init__()
        self._rate, self._per_segment = rate, per_segment

    @property
    def rate(self) -> float:
        """The effective rate, which is 0 in evaluation mode."""
        return self._rate if self.training else 0.0

    def forward(self, values: Tensor) -> Tensor:
        if not (self._per_segment and self.rate):
            return dropout(values, self.rate)
        ones = values.new_ones(*values.shape[:-2], 1, values.shape[-1])
        return values * dropout(ones, self.rate)

    def apply_after_relu(self, values: Tensor) -> Tensor:
        if self._per_segment:
            return self.forward(values.relu())
        return relu_dropout(values, self.rate)
