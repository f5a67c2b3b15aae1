"""`evaluate_split` against token-by-token prediction, and the `eval` command."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import VOCAB_SIZE, build_small_model, build_split, read_metrics

from lmtrain.inference.evaluation import evaluate_split

pytestmark = pytest.mark.usefixtures("plotting_disabled")


@pytest.fixture
def trained_run(run_cli, tiny_corpus):
    """Train tiny.yaml in the directory `run`."""
    run_cli("train --config tiny.yaml --work-dir run")


@pytest.fixture
def evaluate_run(run_cli, trained_run):
    """Return a function that runs `eval --json` with `options` and returns the record."""
    return lambda options="": json.loads(run_cli(f"eval --ckpt run --json {options}").out)


def compute_next_token_loss(model, config, input_ids, target):
    """Return the loss of `target` after `input_ids`, which are read as one segment."""
    state = model.eval().init_state(1, config.eval_context, max_slot_count=0)
    hidden, _, _ = model.body(model.embedding(input_ids[None]), state)
    return -model.head.compute_log_probs(hidden[0, -1])[target].item()


@pytest.mark.parametrize("batch_size", [1, 3, 4])
def test_evaluation_loss_matches_token_by_token_prediction(batch_size):
    model, config = build_small_model(
        "model.cutoffs=[6,20]", "eval.bptt=4", f"eval.batch_size={batch_size}"
    )
    ids = np.random.default_rng(0).integers(VOCAB_SIZE, size=22, dtype=np.int32)
    result = evaluate_split(model, build_split(ids, start_id=3, unknown_id=ids[0]), config)
    assert model.training

    input_ids = torch.tensor([3, *ids])
    loss_sum = sum(
        compute_next_token_loss(model, config, input_ids[: position + 1], target)
        for position, target in enumerate(ids)
    )
    assert result.loss == pytest.approx(loss_sum / 22, abs=1e-5)
    assert (result.tokens, result.unknown_rate) == (22, (ids == ids[0]).mean())


@pytest.mark.parametrize("stride", [1, 2, 4, 6])
@pytest.mark.parametrize("override", ["model.kind=transformer", "model.mem_len=0"])
def test_sliding_window_scores_each_token_in_first_window_containing_it(override, stride):
    model, config = build_small_model(
        override, "eval.bptt=6", f"eval.stride={stride}", "eval.batch_size=1"
    )
    ids = np.random.default_rng(0).integers(VOCAB_SIZE, size=21, dtype=np.int32)
    result = evaluate_split(model, build_split(ids, start_id=3, unknown_id=0), config)

    input_ids, loss_sum = torch.tensor([3, *ids]), 0.0
    for position in range(21):
        window_start = next(start for start in range(0, 21, stride) if position < start + 6)
        context_ids = input_ids[window_start : position + 1]
        loss_sum += compute_next_token_loss(model, config, context_ids, ids[position])
    assert result.loss == pytest.approx(loss_sum / 21, abs=1e-5)
    assert (result.tokens, result.to_record()["stride"]) == (21, stride)


def test_eval_reproduces_metrics_recorded_in_training(evaluate_run):
    for split in ("valid", "test"):
        assert evaluate_run(f"--split {split}").items() <= read_metrics("run", split)[-1].items()
    record = evaluate_run()
    assert record["bits_per_token"] == pytest.approx(math.log2(record["perplexity"]))


@pytest.mark.parametrize(
    "override",
    ["bptt=3", "mem_len=0", "ext_len=2", "same_length=true", "clamp_len=1"],
)
def test_eval_context_override_changes_loss_and_is_reported(evaluate_run, override):
    key, value = override.split("=")
    record = evaluate_run(f"eval.{override}")
    assert record[key] == json.loads(value)
    assert record["tokens"] == 138
    assert record["loss"] != evaluate_run()["loss"]


def test_eval_truncated_by_max_steps_is_marked_partial(evaluate_run, run_cli):
    record = evaluate_run("eval.max_steps=1")
    assert (record["partial"], record["tokens"]) == (True, 80)
    assert "(partial)" in run_cli("eval --ckpt run eval.max_steps=1").out
    assert not evaluate_run("eval.max_steps=2")["partial"]


@pytest.mark.usefixtures("trained_run")
def test_eval_rejects_override_of_model_key(run_cli):
    output = run_cli("eval --ckpt run model.mem_len=3", expected_status=2)
    assert "cannot change model.mem_len" in output.err


@pytest.mark.usefixtures("trained_run")
def test_eval_on_other_corpus_uses_checkpoint_vocabulary(run_cli):
    Path("other").mkdir()
    Path("other/test.txt").write_text("w1 w2 zebra\n")
    output = run_cli("eval --ckpt run data.source=other")
    assert "4 tokens | 25.00% unknown" in output.out
    assert "differs" in output.err


def test_unknown_words_raise_penalized_perplexity_and_warn(run_cli, tiny_corpus):
    train_path = tiny_corpus / "train.txt"
    train_path.write_text(train_path.read_text() + "<unk> <unk> <unk> <unk>\n" * 40)
    run_cli("train --config tiny.yaml --work-dir run")
    lines = (tiny_corpus / "test.txt").read_text().splitlines()
    Path("clean.txt").write_text("\n".join(lines))
    Path("unseen.txt").write_text("\n".join(["a b c d e"] * 6 + lines[6:]))
    outputs = [run_cli(f"eval --ckpt run --json --text {name}.txt") for name in ("clean", "unseen")]
    clean, unseen = (json.loads(output.out) for output in outputs)
    assert unseen["perplexity"] < clean["perplexity"] == clean["penalized_perplexity"]
    assert unseen["penalized_perplexity"] > 2 * clean["penalized_perplexity"]
    assert "Warning" not in outputs[0].err
    assert "21.7% of the tokens are unknown, against 0.0% in the validation" in outputs[1].err
    summary = run_cli("eval --ckpt run --text unseen.txt").out
    assert f"{unseen['penalized_perplexity']:.2f} with unknown words penalized" in summary


@pytest.mark.parametrize("original", ["train", "valid"])
def test_copied_test_split_warns_and_marks_every_result(run_cli, tiny_corpus, original):
    for seed, split in enumerate(("train", "valid")):
        words = random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=400)
        (tiny_corpus / f"{split}.txt").write_text(" ".join(words))
    shutil.copy(tiny_corpus / f"{original}.txt", tiny_corpus / "test.txt")
    output = run_cli("train --config tiny.yaml --work-dir run")
    assert "Warning: " in output.err
    assert "100.0% of test tokens" in output.err
    assert "| 100% repeated" in output.out
    assert read_metrics("run", "test")[0]["repeat_rate"] == 1
    assert run_cli("eval --ckpt run").out == output.out
    assert "100% repeated" in run_cli("compare run").out
    assert json.loads(run_cli("eval --ckpt run --json").out)["repeat_rate"] == 1
    assert read_metrics("run", "valid")[0]["repeat_rate"] == 0
    shutil.copy("run/best.pt", "shared.pt")
    shutil.rmtree("cache")
    assert run_cli("eval --ckpt shared.pt data.source=corpus").out == output.out


def test_fine_tuning_on_pretrained_test_split_marks_it_as_repeated(run_cli, tiny_corpus):
    for seed, split in enumerate(("train", "valid", "test")):
        words = random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=400)
        (tiny_corpus / f"{split}.txt").write_text(" ".join(words))
    assert "repeated" not in run_cli("train --config tiny.yaml --work-dir base").out
    shutil.copytree("corpus", "other")
    shutil.copy("corpus/test.txt", "other/train.txt")
    shutil.copy("corpus/valid.txt", "other/test.txt")
    run_cli("train --config tiny.yaml --work-dir run train.init_from=base data.source=other")
    assert "100% repeated" in run_cli("eval --ckpt run data.source=corpus").out


def test_eval_text_reports_repeated_share(run_cli, tiny_corpus):
    words = random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=1200)
    (tiny_corpus / "train.txt").write_text(" ".join(words[:800]))
    for split in ("valid", "test"):
        (tiny_corpus / f"{split}.txt").write_text("a b c")
    run_cli("train --config tiny.yaml --work-dir run")
    Path("half.txt").write_text(" ".join(words[400:]))
    record = json.loads(run_cli("eval --ckpt run --json --text half.txt").out)
    assert record["repeat_rate"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.usefixtures("wikitext_2_directory")
def test_eval_on_wikitext_2_scores_every_token_at_any_batch_size(run_cli):
    run_cli(
        "train --config wt2-classic.yaml --work-dir run train.max_step=2 model.n_layer=1 "
        "model.d_model=8 model.d_inner=8 model.cutoffs=[100,1000,10000] model.div_val=2"
    )
    records = [
        json.loads(run_cli(f"eval --ckpt run --split test --json {overrides}").out)
        for overrides in ("", "eval.batch_size=97")
    ]
    assert [record["tokens"] for record in records] == [245_569] * 2
    assert records[1]["loss"] == pytest.approx(records[0]["loss"], rel=1e-6)
    assert records[0]["loss"] == read_metrics("run", "test")[0]["loss"]
