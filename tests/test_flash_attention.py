"""FlashAttention's sequence boundaries against the equivalent mask tensor."""

from itertools import pairwise

import pytest
import torch

from lmtrain.ops.attention import build_causal_mask, build_flash_mask, compute_attention


def emulate_packed_kernel(query, key, value, query_offsets, key_offsets, *_, scale):
    """Attend causally within each packed sequence, with its last query at its last key."""
    outputs = []
    for queries, keys in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
        scores = query[slice(*queries), 0] @ key[slice(*keys), 0].T * scale
        query_count, key_count = scores.shape
        is_future = torch.ones_like(scores, dtype=torch.bool).triu(key_count - query_count + 1)
        outputs.append(
            scores.masked_fill(is_future, -torch.inf).softmax(1) @ value[slice(*keys), 0]
        )
    return [torch.cat(outputs)]


@pytest.mark.parametrize("shape", [(1, 1, 4, 8), (2, 7, 27, 5), (3, 150, 450, 64)])
def test_flash_mask_matches_mask_tensor(shape, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", emulate_packed_kernel)
    head_count, query_count, key_count, head_size = shape
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.float16, 2e-3)
    torch.manual_seed(0)
    slot_count = key_count - query_count
    empty_counts = torch.tensor([slot_count, 0, 2, slot_count - 1], device=device)
    leaves = [
        (torch.randn(head_count, 4, length, head_size, device=device) / 2).requires_grad_()
        for length in (query_count, key_count, key_count)
    ]
    flash_mask = build_flash_mask(head_count, query_count, key_count, empty_counts)
    mask = build_causal_mask(leaves[0][0], key_count, empty_counts=empty_counts)
    outputs = [
        compute_attention(*(leaf.to(dtype) for leaf in leaves), flash_mask, 0.0).float(),
        (leaves[0] @ leaves[1].mT + mask).softmax(-1) @ leaves[2],
    ]
    results = [[output, *torch.autograd.grad(output.square().sum(), leaves)] for output in outputs]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()
