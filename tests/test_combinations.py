"""Every valid combination of options works, and every option has an effect."""

import json
import math
import random
from pathlib import Path

import pytest
from helpers import (
    ATTENTION_KINDS,
    assert_identical,
    assert_runs_identical,
    load_weights,
    read_metrics,
    send_sigint,
)

from lmtrain.config.resolution import load_config
from lmtrain.config.schema import FIELDS
from lmtrain.config.validation import validate_training_config
from lmtrain.errors import InputError

TRAIN = "train --config base.yaml --work-dir"
BASE_CONFIG_YAML = """\
data: {source: corpus}
model: {n_layer: 2, n_head: 2, d_model: 8, d_inner: 12, mem_len: 6}
optimizer: {lr: 1e-2}
train: {batch_size: 8, bptt: 12, max_step: 9, log_interval: 2, eval_interval: 2, device: cpu}
eval: {batch_size: 4}
"""
PLATEAU_OVERRIDES = "scheduler.kind=dev_perf optimizer.lr=2"
# For each key, values that differ from the base config, and the overrides that it requires.
OPTIONS = {
    "seed": ([7], ""),
    "model.kind": (["transformer"], ""),
    "model.attention": (ATTENTION_KINDS[1:], ""),
    "model.n_layer": ([1, 3], ""),
    "model.n_head": ([1, 4], ""),
    "model.d_model": ([9, 12], ""),
    "model.d_head": ([1, 5], ""),
    "model.d_inner": ([5], ""),
    "model.dropout": ([0, 0.3], ""),
    "model.dropatt": ([0.2], ""),
    "model.edge_dropout": ([0.2], ""),
    "model.word_dropout": ([0.2], ""),
    "model.segment_dropout": ([True], ""),
    "model.pre_lnorm": ([True], ""),
    "model.final_norm": ([True], ""),
    "model.copy_len": ([1, 30], ""),
    "model.copy_exclude": ([0, 5], "model.copy_len=9"),
    "model.context_dropout": ([0, 0.5], "model.copy_len=9"),
    "model.softmax_loss_weight": ([0, 2], "model.copy_len=9"),
    "model.embed_scale": ([1], ""),
    "model.unigram_init": ([True], ""),
    "model.mem_len": ([0, 1, 30], ""),
    "model.ext_len": ([1, 15], ""),
    "model.same_length": ([True], ""),
    "model.clamp_len": ([1, 4], ""),
    "model.d_embed": ([6, 20], ""),
    "model.cutoffs": (["[1]", "[5,12]", "[3,25]"], ""),
    "model.div_val": ([2], "model.cutoffs=[5,12]"),
    "model.tied": ([False], ""),
    "model.tie_projs": (["[true,false]"], "model.cutoffs=[5] model.d_embed=6"),
    "model.sample_softmax": ([1, 5, 100], ""),
    "model.init": (["uniform"], ""),
    "model.init_std": ([0.1], ""),
    "model.init_range": ([0.3], "model.init=uniform"),
    "model.proj_init_std": ([0.1], "model.d_embed=6"),
    "optimizer.kind": (["sgd", "adagrad", "adamw", "muon"], ""),
    "optimizer.lr": ([0.03], ""),
    "optimizer.momentum": ([0.9], "optimizer.kind=sgd"),
    "optimizer.weight_decay": ([0, 1], "optimizer.kind=muon"),
    "optimizer.adamw_factor": ([2], "optimizer.kind=muon"),
    "scheduler.decay_share": ([0.3], "scheduler.kind=linear"),
    "scheduler.kind": (["linear", "inv_sqrt", "dev_perf", "constant", "step"], ""),
    "scheduler.warmup_step": ([3, 20], ""),
    "scheduler.eta_min": ([1e-3], ""),
    "scheduler.decay_rate": ([0.1], PLATEAU_OVERRIDES),
    "scheduler.patience": ([1], PLATEAU_OVERRIDES),
    "scheduler.lr_min": ([1.5], PLATEAU_OVERRIDES),
    "scheduler.gamma": ([0.5], "scheduler.kind=step"),
    "train.batch_size": ([3, 40], ""),
    "train.batch_chunk": ([2, 3], ""),
    "train.bptt": ([1, 5, 200], ""),
    "train.varlen": ([True], ""),
    "train.clip": ([0, 0.01], ""),
    "train.average": ([0.2, 0.9], ""),
    "train.log_interval": ([3], ""),
    "train.eval_interval": ([5, "null"], ""),
    "train.precision": (["bf16", "fp16"], ""),
    "train.loss_scale": ([1, 128], "train.precision=fp16"),
    "eval.batch_size": ([7, 200], ""),
    "eval.bptt": ([5, 20], ""),
    "eval.mem_len": ([0, 9], ""),
    "eval.ext_len": ([2], ""),
    "eval.same_length": ([True], ""),
    "eval.clamp_len": ([2], ""),
    "eval.stride": ([1, 3], "model.mem_len=0"),
    "eval.cache_size": ([2, 30], "eval.cache_weight=0.2"),
    "eval.cache_sharpness": ([0.5, 500], "eval.cache_size=9 eval.cache_weight=0.2"),
    "eval.cache_weight": ([0.07, 0.9], "eval.cache_size=9"),
    "eval.max_steps": ([1], ""),
}
# Keys of the train section that other modules test: initial weights, limits, devices and outputs.
SEPARATELY_TESTED_KEYS = (
    "init_from max_step epochs max_minutes early_stop checkpoint_minutes device devices gpu0_bsz "
    "tensorboard prompt compile cuda_graph"
)
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


@pytest.fixture(autouse=True)
def base_config_file():
    Path("base.yaml").write_text(BASE_CONFIG_YAML)


def sample_valid_overrides(seed, *fixed_overrides):
    """Add random options to `fixed_overrides`, keeping each one that leaves the config valid."""
    rng, selected = random.Random(seed), dict(override.split("=") for override in fixed_overrides)
    for key in rng.sample(list(OPTIONS), 36):
        values, prerequisites = OPTIONS[key]
        if prerequisites == PLATEAU_OVERRIDES:  # its learning rate is deliberately too high
            continue
        combination = (
            dict(override.split("=") for override in prerequisites.split())
            | {key: rng.choice(values)}
            | selected
        )
        overrides = [f"{name}={value}" for name, value in combination.items()]
        try:
            validate_training_config(load_config("base.yaml", overrides))
        except InputError:
            continue
        selected = combination
    selected.setdefault("optimizer.lr", "1e-2")  # SGD's default rate requires train.clip
    return " ".join(f"{name}={value}" for name, value in selected.items())


def test_options_cover_every_key():
    unlisted_keys = {key for key in FIELDS.keys() - OPTIONS.keys() if not key.startswith("data.")}
    assert unlisted_keys == {f"train.{name}" for name in SEPARATELY_TESTED_KEYS.split()}


@pytest.mark.parametrize("key", [key for key in OPTIONS if key != "eval.batch_size"])
def test_each_option_value_changes_metrics(run_cli, key):
    values, prerequisites = OPTIONS[key]
    earlier_metrics = []
    for index, override in enumerate(["", *(f"{key}={value}" for value in values)]):
        required = prerequisites if override or "cache_size" not in key else ""
        run_cli(f"{TRAIN} run{index} {required} {override}")
        metrics = [
            (
                record["loss"],
                record.get("lr"),
                record.get("loss_scale"),
                record.get("with_cache", record)["loss"],
            )
            for record in read_metrics(f"run{index}")
        ]
        # dev_perf is constant until the validation loss plateaus.
        assert metrics not in earlier_metrics or override == "scheduler.kind=constant", override
        earlier_metrics.append(metrics)


@pytest.mark.parametrize("seed", range(24))
def test_valid_combination_trains_evaluates_and_resumes_exactly(
    run_cli, after_step_callbacks, seed
):
    combination = sample_valid_overrides(seed)
    run_cli(f"{TRAIN} reference {combination}")
    after_step_callbacks[1 + seed % 8] = send_sigint
    run_cli(f"{TRAIN} run {combination}", expected_status=130)
    run_cli("resume --restart-dir run")
    assert_runs_identical("run", "reference")
    loss = json.loads(run_cli("eval --ckpt run --json train.device=cpu").out)["loss"]
    assert math.isfinite(loss)
    (test_record,) = read_metrics("run", "test")
    assert loss == test_record.get("with_cache", test_record)["loss"]


@pytest.mark.parametrize(
    "fixed_overrides",
    [
        "train.devices=2 model.attention=learned_relative train.gpu0_bsz=0",
        # The summation order matters with three ranks.
        "train.devices=3 train.precision=fp32 model.kind=transformer",
    ],
)
def test_valid_combination_resumes_exactly_on_several_workers(run_cli, fixed_overrides):
    combination = sample_valid_overrides(
        fixed_overrides, "scheduler.kind=inv_sqrt", "eval.max_steps=1", *fixed_overrides.split()
    )
    run_cli(f"{TRAIN} reference {combination}")
    run_cli(f"{TRAIN} run {combination} train.max_step=3")
    run_cli("resume --restart-dir run train.max_step=9")
    assert_identical(load_weights("run/last.pt"), load_weights("reference/last.pt"))
