"""Test batch iteration for training and evaluation."""

import numpy as np
import pytest
import torch
from helpers import assert_identical, build_split

from lmtrain.config.resolution import restore_config
from lmtrain.data.batching import BatchIterator, EvaluationColumns, SegmentLayout


def build_sequential_split(token_count):
    """Build a split with the ids 1 to `token_count`, and start id 0."""
    return build_split(np.arange(1, token_count + 1, dtype=np.int32), start_id=0, unknown_id=0)


def build_training_iterator(token_count, overrides):
    return BatchIterator(build_sequential_split(token_count), restore_config({}, overrides.split()))


def get_segment_lengths(batches):
    return [batch.targets.shape[1] for batch in batches]


@pytest.mark.parametrize("token_count", [1, 2, 23, 24])
@pytest.mark.parametrize("column_count", [1, 4, 7, 50])
@pytest.mark.parametrize("layout", ["bptt=1", "bptt=3 ext_len=4", "bptt=100", "bptt=5 stride=2"])
@pytest.mark.parametrize("priming_length", [0, 4])
def test_evaluation_scores_each_token_once_after_priming(
    token_count, column_count, layout, priming_length
):
    overrides = [f"eval.{part}" for part in f"mem_len=0 batch_size={column_count} {layout}".split()]
    config = restore_config({}, overrides)
    priming_length += SegmentLayout.for_evaluation(config).overlap
    columns = EvaluationColumns(build_sequential_split(token_count), config, priming_length)
    items = [columns.get_batch(i, range(columns.column_count)) for i in range(columns.batch_count)]
    batches, masks, _ = zip(*items, strict=True)
    inputs = torch.cat([batch.inputs[:, -batch.targets.shape[1] :] for batch in batches], 1)
    targets, mask = torch.cat([batch.targets for batch in batches], 1), torch.cat(masks, 1)
    assert targets[mask].tolist() == list(range(1, token_count + 1))
    assert torch.equal(inputs[mask], targets[mask] - 1)
    assert not mask[1:, :priming_length].any()
    assert len(mask) <= column_count
    assert mask.any(1).all()


def test_evaluation_uses_fewer_columns_where_priming_would_dominate():
    config = restore_config({}, ["eval.batch_size=64", "eval.bptt=10"])
    split = build_sequential_split(1280)
    counts = [EvaluationColumns(split, config, length).column_count for length in (0, 300, 10**9)]
    assert counts == [64, 4, 1]


def test_training_batches_are_unpadded_and_resume_from_state_dict():
    batches, resumed = (
        build_training_iterator(23, "train.batch_size=2 train.bptt=4") for _ in range(2)
    )
    assert next(batches).targets.tolist() == [[1, 2, 3, 4], [12, 13, 14, 15]]
    resumed.reset(batches.state_dict())
    remaining = list(resumed)
    assert [batch.targets[1].tolist() for batch in remaining] == [[16, 17, 18, 19], [20, 21, 22]]


def test_ext_len_context_does_not_cross_columns():
    batches = build_training_iterator(12, "train.batch_size=2 train.bptt=2 model.ext_len=3")
    assert [batch.inputs[1].tolist() for batch in batches] == [
        [6, 7],
        [6, 7, 8, 9],
        [7, 8, 9, 10, 11],
    ]


def test_tutorial_config_yields_published_batch_count():
    assert len(build_training_iterator(2_049_990, "train.batch_size=20 train.bptt=35")) == 2929


@pytest.mark.parametrize("bptt", [2, 8, 70])
def test_varlen_covers_each_token_once_and_reshuffles_every_epoch(bptt):
    batches = build_training_iterator(
        30_000, f"train.batch_size=1 train.bptt={bptt} train.varlen=true"
    )
    first = list(batches)
    batches.start_next_epoch()
    second = list(batches)
    for epoch in (first, second):
        assert torch.cat([batch.targets[0] for batch in epoch]).tolist() == list(range(1, 30_001))
        assert len(epoch) == len(batches)
        assert max(get_segment_lengths(epoch)) == bptt
        assert 0.7 * bptt < np.mean(get_segment_lengths(epoch)) < 0.97 * bptt
    assert get_segment_lengths(first) != get_segment_lengths(second)


@pytest.mark.parametrize("varlen", ["false", "true"])
def test_get_batch_matches_iteration_and_preserves_state(varlen):
    batches = build_training_iterator(200, f"train.batch_size=2 train.bptt=8 train.varlen={varlen}")
    batches.start_next_epoch()
    first = next(batches)
    state = batches.state_dict()
    actual = [batches.get_batch(index) for index in range(len(batches))]
    assert batches.state_dict() == state
    assert_identical(actual, [first, *batches])


@pytest.mark.parametrize("index", [-1, 3])
def test_get_batch_out_of_range_raises(index):
    with pytest.raises(IndexError, match=r"index must be in \[0, 3\)"):
        build_training_iterator(12, "train.batch_size=2 train.bptt=2").get_batch(index)


def test_varlen_lengths_are_determined_by_seed():
    first, repeated, other_seed = (
        get_segment_lengths(build_training_iterator(50_000, f"train.varlen=true seed={seed}"))
        for seed in (1, 1, 2**62)
    )
    assert first == repeated != other_seed
