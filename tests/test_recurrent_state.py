"""A preallocated state, whose empty slots are masked, against a state that grows."""

import pytest
import torch
from helpers import (
    ATTENTION_KINDS,
    RECIPE_MODEL_OVERRIDES,
    REQUIRES_GPU,
    build_small_model,
)
from torch.utils._pytree import tree_leaves

from lmtrain.models.pointers import NeuralCache
from lmtrain.ops import dispatch

BATCH_SIZE = 3
SEGMENT_LENGTH = 3
SEGMENT_COUNT = 5
# The memory and the pointer histories are full after the third segment.
NEURAL_CACHE = NeuralCache(size=7, sharpness=5.0, weight=0.3)
MODEL_OVERRIDES = {
    **{kind: f"model.mem_len=7 model.attention={kind}" for kind in ATTENTION_KINDS},
    "same-length": "model.mem_len=7 model.same_length=true model.pre_lnorm=true",
    "transformer-copy": "model.kind=transformer model.copy_len=7",
    "recipe": f"model.mem_len=7 {RECIPE_MODEL_OVERRIDES.replace('copy_len=9', 'copy_len=8')}",
}
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(params=["cpu-kernels", "cpu-reference", pytest.param("cuda", marks=REQUIRES_GPU)])
def device(request, monkeypatch):
    """Run the test on the CPU kernels, on the reference ops on the CPU, and on CUDA."""
    if request.param == "cpu-reference":
        monkeypatch.setattr(dispatch, "should_use_cpu_kernel", lambda _: False)
    return request.param.partition("-")[0]


def build_model_and_segments(variant, device):
    """Return a model in training mode, its context, and a list of (input_ids, targets)."""
    overrides = f"model.dropout=0 model.cutoffs=[4] train.bptt={SEGMENT_LENGTH}"
    model, config = build_small_model(*overrides.split(), *MODEL_OVERRIDES[variant].split())
    if model.copy_head:  # the initial bias leaves the pointer almost no probability mass
        model.copy_head.sentinel_bias.detach().zero_()
    # With few distinct ids, most targets are in the pointer histories.
    tokens = torch.randint(8, (BATCH_SIZE, SEGMENT_COUNT * SEGMENT_LENGTH + 1)).to(device)
    input_ids, targets = (ids.split(SEGMENT_LENGTH, 1) for ids in (tokens[:, :-1], tokens[:, 1:]))
    return model.to(device), config.train_context, list(zip(input_ids, targets, strict=True))


def compute_losses_with_growing_state(model, context, segments, neural_cache=None):
    batch_size, segment_losses = len(segments[0][0]), []
    state = model.init_state(batch_size, context, max_slot_count=0, neural_cache=neural_cache)
    for input_ids, targets in segments:
        output, state = model(input_ids, state)
        segment_losses.append(output.compute_token_losses(targets))
    return segment_losses


def get_shapes_and_addresses(state):
    return [(tensor.shape, tensor.data_ptr()) for tensor in tree_leaves(state.state_dict())]


def pop_gradients(model):
    gradients = {name: parameter.grad.to_dense() for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients


@pytest.mark.parametrize("mode", ["training", "evaluation"])
@pytest.mark.parametrize("variant", MODEL_OVERRIDES)
def test_preallocated_state_updated_in_place_matches_growing_state(variant, mode, device):
    model, context, segments = build_model_and_segments(variant, device)
    model.train(mode == "training")
    neural_cache = None if model.training else NEURAL_CACHE
    state = model.init_state(BATCH_SIZE, context, neural_cache=neural_cache)
    initial_buffers = get_shapes_and_addresses(state)
    with torch.set_grad_enabled(model.training):
        expected_losses = compute_losses_with_growing_state(model, context, segments, neural_cache)
        for (input_ids, targets), expected in zip(segments, expected_losses, strict=True):
            output, next_state = model(input_ids, state)
            torch.testing.assert_close(output.compute_token_losses(targets), expected, **TOLERANCES)
            state.copy_from(next_state)
            assert get_shapes_and_addresses(state) == initial_buffers


@pytest.mark.parametrize("variant", MODEL_OVERRIDES)
def test_columns_reset_at_different_steps_match_single_column_runs(variant, device):
    model, context, segments = build_model_and_segments(variant, device)
    reset_steps = [0, 3, 2]  # for each column
    state, segment_losses = model.init_state(BATCH_SIZE, context), []
    for step, (input_ids, targets) in enumerate(segments):
        if step in reset_steps:
            column = reset_steps.index(step)
            state.select_columns(slice(column, column + 1)).reset()
        output, next_state = model(input_ids, state)
        losses = output.compute_token_losses(targets)
        losses[torch.tensor(reset_steps) <= step].mean(1).sum().backward()
        segment_losses.append(losses.detach())
        state.copy_from(next_state)
    actual_gradients = pop_gradients(model)

    for column, reset_step in enumerate(reset_steps):
        column_segments = [[ids[column, None] for ids in pair] for pair in segments[reset_step:]]
        expected = torch.cat(compute_losses_with_growing_state(model, context, column_segments))
        actual = torch.stack(segment_losses)[reset_step:, column]
        torch.testing.assert_close(actual, expected, **TOLERANCES)
        expected.mean(1).sum().backward()
    torch.testing.assert_close(actual_gradients, pop_gradients(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("neural_cache", [None, NEURAL_CACHE], ids=["no-cache", "cache"])
@pytest.mark.parametrize("variant", ["relative", "transformer-copy", "recipe"])
@torch.no_grad()
def test_log_probs_with_empty_slots_sum_to_one_and_match_token_losses(
    variant, neural_cache, device
):
    model, context, segments = build_model_and_segments(variant, device)
    state = model.eval().init_state(BATCH_SIZE, context, neural_cache=neural_cache)
    for input_ids, targets in segments:
        state.select_columns(slice(1, 2)).reset()
        output, next_state = model(input_ids, state)
        log_probs = output.compute_log_probs()
        totals = log_probs.exp().sum(-1)
        torch.testing.assert_close(totals, torch.ones_like(totals))
        actual = -log_probs.gather(2, targets[..., None])[..., 0]
        torch.testing.assert_close(actual, output.compute_token_losses(targets), **TOLERANCES)
        state.copy_from(next_state)


def test_reset_of_growing_state_is_rejected():
    model, config = build_small_model()
    with pytest.raises(ValueError, match="preallocated"):
        model.init_state(1, config.train_context, max_slot_count=0).reset()
