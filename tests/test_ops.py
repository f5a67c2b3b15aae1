"""The CPU kernels and the aligned reference ops, against direct PyTorch implementations."""

import math

import pytest
import torch
from torch.nn import functional as F

from lmtrain.ops import dispatch
from lmtrain.ops.attention import (
    DistanceScores,
    build_causal_mask,
    compute_attention,
    shift_distances_to_keys,
)
from lmtrain.ops.dropout import dropout, relu_dropout
from lmtrain.ops.linear import linear, multiply_matrices, multiply_transposed, pad_rows
from lmtrain.ops.losses import compute_cross_entropy, compute_reference_cross_entropy


def create_loss_inputs(token_count, width, word_count, scale=1.0):
    """Return [hidden, weight, bias] and the targets."""
    torch.manual_seed(0)
    hidden = torch.randn(token_count, width) * scale
    weight = torch.randn(word_count, width) / width**0.5
    return [hidden, weight, torch.randn(word_count)], torch.randint(word_count, (token_count,))


def compute_losses_and_gradients(loss_function, tensors, targets, dtype=torch.float32):
    leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
    losses = loss_function(*leaves, targets)
    # Distinct weights of both signs expose an error in any single token's gradient.
    losses.backward(torch.linspace(-1, 2, len(targets), dtype=dtype))
    return [losses.detach().float(), *(leaf.grad.float() for leaf in leaves)]


def assert_cross_entropy_matches_reference(tensors, targets, tolerance=1e-5):
    actual_results = compute_losses_and_gradients(compute_cross_entropy, tensors, targets)
    expected_results = compute_losses_and_gradients(
        compute_reference_cross_entropy, tensors, targets, torch.float64
    )
    with torch.no_grad():
        actual_results.append(compute_cross_entropy(*tensors, targets))
    expected_results.append(expected_results[0])
    for actual, expected in zip(actual_results, expected_results, strict=True):
        magnitude = max(1.0, expected.abs().max().item()) if expected.numel() else 1.0
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * magnitude)


@pytest.fixture
def reference_fallback_disabled(monkeypatch):
    """Make `compute_cross_entropy` fail if it does not return the CPU kernel's result."""
    monkeypatch.setattr("lmtrain.ops.losses.compute_reference_cross_entropy", None)


@pytest.mark.usefixtures("reference_fallback_disabled")
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 7, 3),
        (33, 5, 1001),
        (700, 16, 3000),
        (2100, 8, 1793),
        (2048, 4, 2048),
        (300, 70, 9000),
    ],
)
def test_cpu_cross_entropy_matches_reference(shape):
    assert_cross_entropy_matches_reference(*create_loss_inputs(*shape))


@pytest.mark.usefixtures("reference_fallback_disabled")
@pytest.mark.parametrize("is_confident", [False, True])
@pytest.mark.parametrize("shape", [(33, 64, 1001), (2100, 64, 1793)])
def test_cpu_cross_entropy_in_bf16_has_error_comparable_to_reference(shape, is_confident):
    tensors, targets = create_loss_inputs(*shape)
    if is_confident:
        tensors[0] = 20 * F.normalize(tensors[1][targets])
    autocast = torch.autocast("cpu", torch.bfloat16)
    loss_functions = (
        autocast(compute_cross_entropy),
        autocast(compute_reference_cross_entropy),
        compute_reference_cross_entropy,
    )
    results = [compute_losses_and_gradients(f, tensors, targets) for f in loss_functions]
    for actual, bf16_reference, expected in zip(*results, strict=True):
        max_error = max(3 * (bf16_reference - expected).norm(), expected.norm() / 128)
        assert 0 < (actual - expected).norm() < max_error


def test_cross_entropy_of_zero_tokens_has_zero_gradients():
    assert_cross_entropy_matches_reference(*create_loss_inputs(0, 4, 9))


@pytest.mark.parametrize("scale", [4, 6, 10, 30, 1e3, 1e6, 1e12])
@pytest.mark.parametrize("is_confident", [False, True])
def test_cross_entropy_with_large_logits_matches_reference(scale, is_confident):
    tensors, targets = create_loss_inputs(50, 8, 300, scale)
    if is_confident:
        targets = F.linear(*tensors).argmax(1)
    assert_cross_entropy_matches_reference(tensors, targets, tolerance=1e-4)


@pytest.mark.parametrize("offset", [-500, -90, -60, -50, 50, 60, 90, 500])
def test_cross_entropy_with_offset_on_all_logits_matches_reference(offset):
    (hidden, weight, bias), targets = create_loss_inputs(50, 8, 300)
    assert_cross_entropy_matches_reference([hidden, weight, bias + offset], targets, tolerance=1e-4)


@pytest.mark.parametrize("outlier_bias", [30, 60, 85, 200])
def test_cross_entropy_with_one_outlier_logit_matches_reference(outlier_bias):
    (hidden, weight, bias), targets = create_loss_inputs(50, 8, 300)
    bias[299] = outlier_bias
    assert_cross_entropy_matches_reference([hidden, weight, bias], targets)


def test_cross_entropy_propagates_nan_to_affected_token_only():
    (hidden, weight, bias), targets = create_loss_inputs(5, 4, 9)
    hidden[2] = math.nan
    losses = compute_cross_entropy(hidden, weight, bias, targets)
    assert losses.isnan().tolist() == [False, False, True, False, False]


def test_cross_entropy_backward_with_retained_graph_is_repeatable():
    (hidden, weight, bias), targets = create_loss_inputs(20, 4, 30)
    loss = compute_cross_entropy(hidden.requires_grad_(), weight, bias, targets).sum()
    expected, actual = (torch.autograd.grad(loss, hidden, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_dropout_zeroes_elements_at_rate_and_preserves_mean(rate):
    torch.manual_seed(0)
    values = torch.ones(250_001, 4, requires_grad=True)
    output = dropout(values, rate)
    is_dropped = output == 0
    # Each column uses a different 16 bits of a 64-bit random integer.
    assert is_dropped.float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.004)
    assert (is_dropped[:, 0] & is_dropped[:, 3]).float().mean() == pytest.approx(rate**2, abs=0.004)
    assert output.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.equal(torch.autograd.grad(output.sum(), values)[0], output)
    assert not torch.equal(dropout(values, rate), output)


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.3, 0.5, 0.8])
def test_dropout_of_elements_with_shared_random_bits_is_independent(rate):
    torch.manual_seed(0)
    first_mask, second_mask = dropout(torch.ones(2, 1_000_000), rate) == 0
    masks = (first_mask, second_mask, first_mask & second_mask)
    actual_rates = [mask.float().mean().item() for mask in masks]
    assert actual_rates == pytest.approx([rate, rate, rate**2], abs=0.0015)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [7, 40_001])
def test_relu_dropout_matches_relu_followed_by_dropout(dtype, size):
    values, output_gradient = torch.randn(2, size, dtype=dtype, requires_grad=True)
    results = []
    for function in (relu_dropout, lambda inputs, rate: dropout(inputs.relu(), rate)):
        torch.manual_seed(0)
        output = function(values, 0.3)
        results.append([output, *torch.autograd.grad(output, values, output_gradient)])
    torch.testing.assert_close(*results)


def test_dropout_in_bf16_preserves_mean():
    torch.manual_seed(0)
    values = (torch.rand(100_000) + 1).bfloat16()
    output = dropout(values, 0.1)
    assert output.dtype == torch.bfloat16
    scales = (output.float() / values)[output != 0]
    assert scales.mean().item() == pytest.approx(1 / 0.9, rel=5e-4)


def test_pad_rows_repeats_first_row_up_to_rounded_count():
    assert pad_rows(torch.arange(5, 8)).tolist() == [5, 6, 7, 5]
    row_counts = sorted({len(pad_rows(torch.arange(count))) for count in range(1025)})
    assert row_counts[:8] == [0, 1, 2, 4, 8, 16, 32, 48]
    assert row_counts[-8:] == list(range(576, 1025, 64))


def compute_distances(query_count, key_count):
    """Return [query_count, key_count]. The distance to a key after the query is negative."""
    return torch.arange(key_count - query_count, key_count)[:, None] - torch.arange(key_count)


def compute_expected_distance_scores(query, vectors, biases):
    key_count = vectors.shape[1] - 1
    row_indices = key_count - compute_distances(query.shape[2], key_count).clamp(min=0)
    scores = torch.einsum("hbqe,hqke->hbqk", query, vectors[:, row_indices])
    # Casting last keeps the sum for the bias gradient in fp32 under autocast.
    return scores + biases[:, None, row_indices].expand_as(scores).to(scores.dtype)


def compute_expected_attention(empty_counts, query, key, value, *distance_tables):
    query_count, key_count = query.shape[2], key.shape[2]
    scores = query @ key.mT
    if distance_tables:
        scores = scores + compute_expected_distance_scores(query, *distance_tables)
    scores = scores.masked_fill(compute_distances(query_count, key_count) < 0, -math.inf)
    for column, empty_count in enumerate([] if empty_counts is None else empty_counts):
        scores[:, column, :, :empty_count] = -math.inf
    return scores.softmax(-1) @ value


def assert_attention_matches_definition(shape, has_distance_scores, empty_counts=None):
    torch.manual_seed(0)
    head_count, batch_size, query_count, key_count, head_size = shape
    lengths = (query_count, key_count, key_count)
    leaf_shapes = [(head_count, batch_size, length, head_size) for length in lengths]
    if has_distance_scores:
        leaf_shapes += [(head_count, key_count + 1, head_size), (head_count, key_count + 1)]
    leaves = [(torch.randn(leaf_shape) / 2).requires_grad_() for leaf_shape in leaf_shapes]
    query, key, value, *distance_tables = leaves
    mask = build_causal_mask(query[0], key_count, empty_counts=empty_counts)
    assert mask.ndim == (2 if empty_counts is None else 3)
    distance_scores = DistanceScores(query, *distance_tables) if distance_tables else None

    actual = compute_attention(query, key, value, mask, 0.0, distance_scores)
    expected = compute_expected_attention(empty_counts, *leaves)
    tolerances = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(actual, expected, **tolerances)
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), leaves),
        torch.autograd.grad(expected.square().sum(), leaves),
        **tolerances,
    )
    with torch.no_grad():  # the CPU kernel has separate branches for inference
        actual = compute_attention(query, key, value, mask, 0.0, distance_scores)
    torch.testing.assert_close(actual, expected, **tolerances)


@pytest.mark.parametrize("uses_cpu_kernels", [True, False])
@pytest.mark.parametrize("has_distance_scores", [True, False])
@pytest.mark.parametrize("has_empty_keys", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 4, 7, 5), (1, 1, 1, 6, 8), (3, 9, 130, 301, 41)])
def test_attention_outputs_and_gradients_match_definition(
    shape, has_empty_keys, has_distance_scores, uses_cpu_kernels, monkeypatch
):
    monkeypatch.setattr(dispatch, "should_use_cpu_kernel", lambda _: uses_cpu_kernels)
    _, batch_size, query_count, key_count, _ = shape
    empty_counts = torch.linspace(key_count - query_count, 0, batch_size).long()
    assert_attention_matches_definition(
        shape, has_distance_scores, empty_counts if has_empty_keys else None
    )


def test_cpu_attention_with_dropout_applies_mask_of_each_column(monkeypatch):
    """A nonzero rate selects the unfused branch, which repeats a [B, L, K] mask for each head."""
    monkeypatch.setattr("lmtrain.ops.attention.dropout", lambda probs, _: probs)
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, 3, length, 5) for length in (4, 7, 7))
    empty_counts = torch.tensor([3, 0, 1])
    mask = build_causal_mask(query[0], 7, empty_counts=empty_counts)
    actual = compute_attention(query, key, value, mask, 0.5)
    torch.testing.assert_close(actual, compute_expected_attention(empty_counts, query, key, value))


@pytest.mark.parametrize(("query_count", "key_count"), [(1, 1), (1, 5), (4, 4), (3, 8)])
def test_shift_distances_to_keys_maps_each_visible_key_to_its_distance(query_count, key_count):
    shifted = shift_distances_to_keys(torch.arange(key_count, -1, -1).repeat(query_count, 1))
    for query_index in range(query_count):
        position = key_count - query_count + query_index
        assert shifted[query_index, : position + 1].tolist() == list(range(position, -1, -1))


@pytest.mark.parametrize("batch_shape", [(1,), (1, 1), (3,), (7, 41), (300,), (0,)])
@pytest.mark.parametrize("output_size", [256, 257])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_in_inference_matches_torch(batch_shape, output_size, has_bias):
    torch.manual_seed(0)
    inputs, weight = torch.randn(*batch_shape, 400)[..., ::2], torch.randn(output_size, 200)
    bias = torch.randn(output_size) if has_bias else None
    expected = F.linear(inputs, weight, bias)
    with torch.no_grad():
        torch.testing.assert_close(linear(inputs, weight, bias), expected, rtol=0, atol=1e-4)


def assert_outputs_and_gradients_close(function, expected_function, input_shapes, uses_bf16=True):
    """Compare the functions on random inputs of `input_shapes`, by relative error in norm."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in input_shapes]
    with torch.autocast("cpu", torch.bfloat16, enabled=uses_bf16, cache_enabled=False):
        outputs = function(*leaves), expected_function(*leaves)
    output_gradient = torch.randn(outputs[1].shape).to(outputs[1].dtype)
    results = [
        (output, *torch.autograd.grad(output, leaves, output_gradient)) for output in outputs
    ]
    for actual, expected in zip(*results, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert (actual - expected).norm() <= expected.norm() * (5e-3 if uses_bf16 else 1e-5)


@pytest.mark.parametrize("uses_bf16", [False, True])
@pytest.mark.parametrize("shape", [(7, 41, 200, 257), (2, 900, 30, 700), (2, 900, 700, 30)])
def test_linear_outputs_and_gradients_match_torch(shape, uses_bf16):
    *batch_shape, input_size, output_size = shape
    input_shapes = [(*batch_shape, input_size), (output_size, input_size), (output_size,)]
    assert_outputs_and_gradients_close(linear, F.linear, input_shapes, uses_bf16)


@pytest.mark.parametrize("left_layout", ["row-major", "column-major", "strided"])
@pytest.mark.parametrize("right_layout", ["row-major", "column-major", "strided"])
@pytest.mark.parametrize("shape", [(900, 300, 40), (40, 300, 900), (9000, 1, 1000)])
def test_multiply_matrices_matches_torch_for_any_layout(
    shape, left_layout, right_layout, monkeypatch
):
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):  # test oneDNN on every CPU that has it
        monkeypatch.setattr(dispatch, "_ONEDNN_DTYPES", {torch.float32})

    def create_matrix(row_count, column_count, layout):
        if layout == "column-major":
            return torch.randn(column_count, row_count).T
        return torch.randn(row_count, column_count + (layout == "strided"))[:, :column_count]

    torch.manual_seed(0)
    left, right = create_matrix(*shape[:2], left_layout), create_matrix(*shape[1:], right_layout)
    torch.testing.assert_close(multiply_matrices(left, right), left @ right, rtol=0, atol=2e-4)


@pytest.fixture
def aligned_ops_enabled(monkeypatch):
    """Select the reference ops, which pad their operands under bf16 autocast."""
    monkeypatch.setattr(dispatch, "should_use_cpu_kernel", lambda _: False)
    with torch.autocast("cpu", torch.bfloat16):
        assert dispatch.should_align_sizes(torch.empty(0))


@pytest.mark.usefixtures("aligned_ops_enabled")
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("input_size", "output_size"), [(13, 21), (16, 3), (5, 8)])
def test_aligned_linear_matches_unpadded_product(input_size, output_size, has_bias):
    input_shapes = [(3, 7, input_size), (output_size, input_size)] + [(output_size,)] * has_bias
    assert_outputs_and_gradients_close(linear, F.linear, input_shapes)


@pytest.mark.usefixtures("aligned_ops_enabled")
@pytest.mark.parametrize(("inner_size", "column_count"), [(13, 21), (16, 3), (5, 8)])
def test_aligned_multiply_transposed_matches_unpadded_product(inner_size, column_count):
    input_shapes = [(3, 7, inner_size), (3, column_count, inner_size)]
    assert_outputs_and_gradients_close(
        multiply_transposed, lambda left, right: left @ right.mT, input_shapes
    )


@pytest.mark.usefixtures("aligned_ops_enabled")
@pytest.mark.parametrize("head_count", [1, 3])
@pytest.mark.parametrize(("query_count", "key_count"), [(1, 4), (5, 5), (3, 7), (5, 8), (7, 19)])
def test_aligned_distance_scores_match_definition(head_count, query_count, key_count):
    is_future_key = compute_distances(query_count, key_count) < 0
    table_shape = (head_count, key_count + 1)
    assert_outputs_and_gradients_close(
        lambda *leaves: DistanceScores(*leaves).compute_by_key().masked_fill(is_future_key, 0),
        lambda *leaves: compute_expected_distance_scores(*leaves).masked_fill(is_future_key, 0),
        [(head_count, 2, query_count, 5), (*table_shape, 5), table_shape],
    )


@pytest.mark.usefixtures("aligned_ops_enabled")
@pytest.mark.parametrize(("width", "word_count"), [(13, 3), (16, 65), (5, 64)])
def test_aligned_cross_entropy_matches_unpadded_loss(width, word_count):
    targets = torch.linspace(0, word_count - 1, 11).long()
    assert_outputs_and_gradients_close(
        lambda *leaves: compute_cross_entropy(*leaves, targets),
        lambda *leaves: F.cross_entropy(F.linear(*leaves).float(), targets, reduction="none"),
        [(11, width), (word_count, width), (word_count,)],
    )
