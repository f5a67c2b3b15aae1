import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    VOCAB_SIZE,
    SimulatedKillError,
    assert_runs_close,
    assert_runs_identical,
    build_small_model,
    load_weights,
    read_directory_files,
    read_metrics,
    send_sigint,
    simulate_kill,
    write_corpus,
)

import lmtrain
from lmtrain.models.language_model import build_model
from lmtrain.models.weights import extend_last_cluster
from lmtrain.runs.checkpoint import Checkpoint

PRETRAIN = "train --config tiny.yaml --work-dir base"
FINE_TUNE = "train --config tiny.yaml train.init_from=base data.source=other --work-dir"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


@pytest.fixture(autouse=True)
def fine_tuning_corpus():
    """Write a corpus with different word frequencies, in which one token in six is a new word."""
    for path in write_corpus(Path("other"), seed=1).iterdir():
        lines = path.read_text().splitlines()
        path.write_text("".join(line.rpartition(" ")[0] + " novel\n" for line in lines))


def test_fine_tuning_with_limited_vocabulary_starts_from_pretrained_weights(run_cli):
    run_cli(f"{PRETRAIN} train.max_step=40")
    files_before = read_directory_files("base")
    output = run_cli(f"{FINE_TUNE} run optimizer.lr=1e-12 data.max_vocab=3")
    assert "16.67% of the training tokens are unknown" in output.err
    assert "| 16.67% unknown" in output.out
    torch.testing.assert_close(load_weights("run/last.pt"), load_weights("base/best.pt"))
    fine_tuned, base = (Checkpoint.load(Path(directory)) for directory in ("run", "base"))
    assert fine_tuned.vocabulary.words == base.vocabulary.words
    assert (read_metrics("run")[0]["step"], read_metrics("run")[-1]["step"]) == (4, 12)
    assert read_directory_files("base") == files_before

    run_cli(f"{FINE_TUNE} default_lr data.max_vocab=3")
    assert read_metrics("default_lr", "test")[0]["loss"] < read_metrics("run", "test")[0]["loss"]


@pytest.mark.parametrize(
    "pretraining_overrides",
    ["model.kind=transformer data.eos=false", "model.d_model=10 data.lowercase=true"],
)
def test_fine_tuning_keeps_pretrained_architecture_and_tokenizer(run_cli, pretraining_overrides):
    run_cli(f"{PRETRAIN} {pretraining_overrides}")
    Path("short.yaml").write_text(
        "model: {d_model: 64, cutoffs: [3], dropout: 0.3}\ntrain: {max_step: 2, init_from: base}"
    )
    run_cli("train --config short.yaml data.source=other --work-dir run")
    fine_tuned, base = (Checkpoint.load(Path(directory)).config for directory in ("run", "base"))
    assert fine_tuned.model == base.model.model_copy(update={"dropout": 0.3, "mem_len": 128})
    assert fine_tuned.data == base.data.model_copy(update={"source": fine_tuned.data.source})


@pytest.mark.parametrize(
    ("pretraining_overrides", "override", "message"),
    [
        (
            "",
            "model.n_layer=3",
            "model.n_layer must be 2, as in the model of train.init_from, got 3",
        ),
        (
            "",
            "model.cutoffs=[5]",
            "model.cutoffs must be [5, 12], as in the model of train.init_from, got [5]",
        ),
        (
            "",
            "data.lowercase=true",
            "data.lowercase must be False, as in the model of train.init_from, got True",
        ),
        ("model.attention=learned_relative", "train.bptt=9", "must be 14, the number of learned"),
    ],
)
def test_fine_tuning_rejects_override_of_pretrained_key(
    run_cli, pretraining_overrides, override, message
):
    run_cli(f"{PRETRAIN} {pretraining_overrides}")
    assert message in run_cli(f"{FINE_TUNE} run {override}", expected_status=2).err
    assert not Path("run").exists()


def test_fine_tuning_rejects_mostly_unknown_corpus(run_cli):
    run_cli(PRETRAIN)
    Path("other/train.txt").write_text("un autre w1 texte\n" * 50)
    error = run_cli(f"{FINE_TUNE} run data.max_vocab=9", expected_status=2).err
    assert re.search("75% of the words.*increase data.max_vocab", error)


@pytest.mark.parametrize(
    ("overrides", "expected_words"),
    [
        ("", ["novel", "twice"]),
        ("data.min_freq=1", ["novel", "twice", "once"]),
        ("data.max_vocab=27", ["novel"]),
    ],
)
def test_fine_tuning_appends_new_words_by_frequency(run_cli, overrides, expected_words):
    run_cli(f"{PRETRAIN} train.max_step=1 data.min_freq=1 data.max_vocab=26")
    with Path("other/train.txt").open("a") as file:
        file.write("once twice twice\n")
    output = run_cli(f"{FINE_TUNE} run train.max_step=1 {overrides}")
    assert f"26 pretrained words and {len(expected_words)} new" in output.err
    assert "| 0.00% unknown" in output.out
    assert lmtrain.load("run").vocabulary == lmtrain.load("base").vocabulary + expected_words


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "model.tied=false",
        "model.cutoffs=[9,20] model.div_val=2",
        "model.cutoffs=[9,20] model.div_val=2 model.tied=false",
        "model.cutoffs=[9] model.sample_softmax=5",
    ],
)
def test_new_words_take_at_most_their_share_of_last_cluster(overrides):
    pretrained, config = build_small_model(*overrides.split())
    pretrained.head.initialize_biases(torch.rand(VOCAB_SIZE))
    weights, counts = dict(pretrained.state_dict()), torch.randint(1, 9, [VOCAB_SIZE + 7]).double()
    extend_last_cluster(weights, config.model, counts)
    model = build_model(config.model, len(counts), config.train.bptt)
    model.load_state_dict(weights)
    hidden, start = 0.5 * torch.randn(50, 16), model.clusters.starts[-1]
    old, new = (m.head.compute_log_probs(hidden).exp() for m in (pretrained, model))
    torch.testing.assert_close(new.sum(1), torch.ones(50))
    torch.testing.assert_close(new[:, :start], old[:, :start])
    shares = new[:, VOCAB_SIZE:].sum(1, keepdim=True) / new[:, start:].sum(1, keepdim=True)
    torch.testing.assert_close(new[:, start:VOCAB_SIZE], old[:, start:] * (1 - shares))
    max_share = counts[VOCAB_SIZE:].sum() / counts[start:].sum()
    assert max_share / 5 < shares.min() <= shares.max() <= max_share
    ratios = new[:, VOCAB_SIZE:] / counts[VOCAB_SIZE:].float()
    torch.testing.assert_close(ratios, ratios[:, :1].expand_as(ratios))


@pytest.mark.parametrize(
    "overrides", ["", "model.cutoffs=[] model.div_val=1 model.tied=false model.sample_softmax=9"]
)
def test_fine_tuning_learns_new_word(run_cli, overrides):
    run_cli(f"{PRETRAIN} {overrides}")
    run_cli(f"{FINE_TUNE} run train.max_step=50 {overrides}")
    predictions = lmtrain.load("run").predict("w3 w4 w5 w6")
    assert {p.word: p.probability for p in predictions}["novel"] > 1 / 6  # its frequency


def test_missing_pretrained_checkpoint_error_names_key(run_cli):
    assert (
        "train.init_from must be an existing" in run_cli(f"{FINE_TUNE} run", expected_status=2).err
    )


def test_fine_tuning_resumes_exactly_after_pretrained_run_is_deleted(run_cli, after_step_callbacks):
    run_cli(f"{PRETRAIN} model.d_model=10")
    run_cli(f"{FINE_TUNE} reference model.sample_softmax=3")
    after_step_callbacks.update({2: simulate_kill, 5: send_sigint})
    with pytest.raises(SimulatedKillError):
        run_cli(f"{FINE_TUNE} run model.sample_softmax=3")
    shutil.rmtree("base")
    assert "model.sample_softmax: 3 -> 0" in run_cli(f"{FINE_TUNE} run", expected_status=2).err
    run_cli(f"{FINE_TUNE} run model.sample_softmax=3", expected_status=130)
    run_cli("resume --restart-dir run")
    assert_runs_identical("run", "reference")


def test_fine_tuning_on_two_workers_matches_one(run_cli):
    run_cli(PRETRAIN)
    overrides = "model.dropout=0 optimizer.kind=sgd optimizer.lr=0.5"
    run_cli(f"{FINE_TUNE} reference {overrides}")
    run_cli(f"{FINE_TUNE} run {overrides} train.devices=2")
    assert_runs_close("run", "reference")
