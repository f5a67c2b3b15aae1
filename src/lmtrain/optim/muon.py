"""Muon (Jordan et al., 2024): momentum, with each matrix's update approximately orthogonalized.

torch's version runs only in bf16, which is about 100 times slower on a CPU that lacks it, and on
one matrix at a time. Like a fused optimizer, this one unscales and skips without synchronizing.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from lmtrain.ops import dispatch
from lmtrain.ops.linear import align_dims

# A quintic polynomial that takes every singular value to about 1 in this many iterations.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATION_COUNT = 5


class Muon(torch.optim.Optimizer):
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "fused": True})
        self._momentum, self._weight_decay, self._dtype = momentum, weight_decay, dtype
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in self.param_groups[0]["params"]:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        self._batches = [
            (batch, batch[0].new_zeros(len(batch), *shape)) for shape, batch in by_shape.items()
        ]
        self._link_momentum_buffers()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._link_momentum_buffers()

    def _link_momentum_buffers(self) -> None:
        """Make each matrix's saved state a view of its batch's momentum."""
        for matrices, momentum in self._batches:
            for matrix, buffer in zip(matrices, momentum, strict=True):
                state = self.state[matrix]
                state["momentum_buffer"] = buffer.copy_(state.get("momentum_buffer", buffer))

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        is_applied = (
            group["params"][0].new_ones(()) if self.found_inf is None else 1 - self.found_inf
        )
        rate, momentum_weight = is_applied * group["lr"], is_applied * (1 - self._momentum)
        torch._foreach_mul_(group["params"], 1 - rate * self._weight_decay)
        for matrices, momentum in self._batches:
            gradients = torch.stack([cast(Tensor, matrix.grad) for matrix in matrices])
            gradients.mul_(is_applied if self.grad_scale is None else is_applied / self.grad_scale)
            momentum.lerp_(gradients.nan_to_num_(0.0, 0.0, 0.0), momentum_weight)
            directions = orthogonalize_matrices(
                gradients.lerp_(momentum, self._momentum), self._dtype
            )
            _, row_count, column_count = momentum.shape
            step_size = rate * max(1, row_count / column_count) ** 0.5
            # A dimensioned `step_size` promotes the product to fp32.
            updates = torch.mul(directions, step_size[None], out=gradients)
            torch._foreach_sub_(matrices, updates.unbind())


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Orthogonalize `matrices`, [count, rows, columns], by Newton-Schulz iteration in `dtype`."""
    _, row_count, column_count = matrices.shape
    if row_count > column_count:
        return orthogonalize_matrices(matrices.mT, dtype).mT
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    result = torch.div(matrices, norms, out=torch.empty_like(matrices, dtype=dtype))
    if dispatch.should_align_sizes(result):
        result = align_dims(result, -2, -1)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATION_COUNT):
        gram = result @ result.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.baddbmm(result, polynomial, result, beta=linear)
    return result[:, :row_count, :column_count]
