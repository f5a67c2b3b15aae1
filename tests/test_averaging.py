"""Weight averaging (`train.average`), alone and as part of the wt2 recipe."""

import json

import pytest
import torch
from helpers import (
    RECIPE_OVERRIDES,
    assert_identical,
    assert_runs_close,
    load_weights,
    read_metrics,
)

TRAIN = "train --config tiny.yaml --work-dir"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def test_averaging_saves_weighted_mean_without_changing_trained_weights(run_cli):
    weights_by_step = {}
    for step in (1, 2, 3):
        run_cli(f"{TRAIN} unaveraged{step} scheduler.kind=constant train.max_step={step}")
        weights_by_step[step] = load_weights(f"unaveraged{step}/last.pt")
    run_cli(f"{TRAIN} run scheduler.kind=constant train.max_step=3 train.average=0.5")
    checkpoint = torch.load("run/last.pt")
    assert_identical(checkpoint["training"]["unaveraged"], weights_by_step[3])
    # With train.average=0.5, each step's coefficient is proportional to its number.
    expected = {
        name: sum(step * weights[name] for step, weights in weights_by_step.items()) / 6
        for name in weights_by_step[3]
    }
    torch.testing.assert_close(checkpoint["weights"], expected)
    assert_identical(load_weights("run/best.pt"), checkpoint["weights"])
    record = json.loads(run_cli("eval --ckpt run --split valid --json train.device=cpu").out)
    assert record["loss"] == read_metrics("run", "valid")[-1]["loss"]


@pytest.mark.parametrize("partition_override", ["train.batch_chunk=3", "train.devices=2"])
def test_recipe_with_partitioned_batch_matches_unpartitioned_run(run_cli, partition_override):
    overrides = f"{RECIPE_OVERRIDES} model.dropout=0 train.precision=fp32 eval.cache_size=9"
    run_cli(f"{TRAIN} baseline {overrides}")
    run_cli(f"{TRAIN} partitioned {overrides} {partition_override}")
    assert_runs_close("partitioned", "baseline", tolerance=1e-4)
    actual, expected = (
        read_metrics(directory, "test")[0]["with_cache"]["loss"]
        for directory in ("partitioned", "baseline")
    )
    assert actual == pytest.approx(expected, rel=1e-4)
