"""Matrix products, and the padding that keeps them on fast kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from lmtrain.ops import dispatch

# cuBLAS uses its fast tensor-core kernels only where all sizes are multiples of this.
ALIGNMENT = 8
_MIN_PARALLEL_WEIGHT_SIZE = 1 << 15
_ROW_COUNTS_PER_DOUBLING = 8
_MIN_ROW_STEP = 16


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear(inputs, weight, bias)`."""
    output_size, input_size = weight.shape
    dtype = dispatch.get_cpu_kernel_dtype(inputs)
    if dtype is None:
        if not dispatch.should_align_sizes(inputs):
            return F.linear(inputs, weight, bias)
        bias = None if bias is None else align_dims(bias, -1)
        return _truncate_last_dim(
            F.linear(align_dims(inputs, -1), align_dims(weight, -2, -1), bias), output_size
        )
    row_count = inputs.numel() // input_size
    is_inference = dtype == weight.dtype and not torch.is_grad_enabled()
    is_splittable = output_size % 2 == 0 and weight.numel() >= _MIN_PARALLEL_WEIGHT_SIZE
    if row_count == 1 and is_inference and is_splittable:
        # One row is bound by reading `weight`, which torch parallelizes only in a batched product.
        column = inputs.reshape(1, 1, input_size).mT
        halves = torch.bmm(weight.reshape(2, -1, input_size), column.expand(2, -1, -1))
        outputs = halves.view(*inputs.shape[:-1], output_size)
        return outputs if bias is None else outputs.add_(bias)
    if row_count * weight.numel() < dispatch.MIN_ONEDNN_MULTIPLICATIONS:
        return F.linear(inputs, weight, bias)
    rows = inputs.reshape(row_count, input_size)
    if is_inference:
        outputs = multiply_matrices(pad_rows(rows), weight.T, bias)[:row_count]
    else:
        outputs = _CpuLinear.apply(rows.to(dtype), weight, bias)  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], output_size)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Compute the batched product `left @ right.mT`."""
    if not dispatch.should_align_sizes(left):
        return left @ right.mT
    return _truncate_last_dim(align_dims(left, -1) @ align_dims(right, -2, -1).mT, right.shape[-2])


def align_dims(tensor: Tensor, *dims: int, multiple: int = ALIGNMENT, value: float = 0.0) -> Tensor:
    """Pad the end of each of `dims`, which count from the last, to a `multiple`."""
    padding = [0] * (-2 * min(dims))
    for dim in dims:
        padding[-2 * dim - 1] = -tensor.shape[dim] % multiple
    return F.pad(tensor, padding, value=value) if any(padding) else tensor


def _truncate_last_dim(tensor: Tensor, size: int) -> Tensor:
    return tensor[..., :size] if tensor.shape[-1] > size else tensor


def round_row_count(row_count: int) -> int:
    """Round `row_count` up to one of a few values.

    oneDNN compiles and caches a kernel for each shape, so arbitrary row counts would cost time and
    about a gigabyte of memory.
    """
    if not row_count:
        return 0
    power_of_two = 1 << row_count.bit_length() - 1
    step = max(min(power_of_two, _MIN_ROW_STEP), power_of_two // _ROW_COUNTS_PER_DOUBLING)
    return row_count + -row_count % step


def pad_rows(rows: Tensor) -> Tensor:
    """Repeat the first row up to `round_row_count`. The caller discards the extra results."""
    padding = round_row_count(len(rows)) - len(rows)
    return torch.cat([rows, rows[:1].expand(padding, *rows.shape[1:])]) if padding else rows


def multiply_matrices(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `left @ right + bias` for matrices of one dtype, without autograd."""
    (row_count, inner_size), column_count = left.shape, right.shape[1]
    if not dispatch.should_use_onednn(left, left.numel() * column_count):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    if bias is None and left.dtype == torch.bfloat16:
        return left @ right  # also oneDNN, and accepts either memory layout
    is_left_larger = left.numel() > (inner_size + row_count) * column_count
    if bias is None and not left.is_contiguous() and is_left_larger:
        # oneDNN copies a transposed left operand, so make that the smaller one.
        return _multiply_with_onednn(right.T, left.T, None).T
    return _multiply_with_onednn(left, right, bias)


def _multiply_with_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    # A `right` with gaps between its rows would select a kernel that is 100 times slower.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
    return product


class _CpuLinear(torch.autograd.Function):
    """Computes in the dtype of `inputs`. Each pass casts `weight` again, to save memory."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        bias = None if bias is None else bias.to(inputs.dtype)
        return multiply_matrices(inputs, weight.to(inputs.dtype).T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            multiply_matrices(grad, weight.to(grad.dtype)) if needs_input_grad else None,
            multiply_matrices(grad.T, inputs) if needs_weight_grad else None,
            grad.sum(0) if needs_bias_grad else None,
        )
