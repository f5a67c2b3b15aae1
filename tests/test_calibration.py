"""The copy head on short contexts: isolated lines and the start of generated text."""

import math
import shutil
from collections import Counter
from itertools import groupby
from pathlib import Path

import pytest
import torch
from helpers import RECIPE_MODEL_OVERRIDES, build_small_model, read_metrics

import lmtrain
from lmtrain.runs.checkpoint import Checkpoint

# Generated from word lists. "Elizabeth" starts 56% of the lines.
CORPUS_PATH = Path(__file__).parent / "cases/isolated_lines.txt"
pytestmark = pytest.mark.usefixtures("plotting_disabled")


@pytest.mark.parametrize("seed", [1111, 4])
def test_default_copy_head_is_calibrated_on_isolated_lines(seed):
    lines = Path(shutil.copy(CORPUS_PATH, "corpus.txt")).read_text().splitlines()
    overrides = "data.source=corpus.txt model.n_layer=1 model.d_model=32 model.d_inner=64"
    run = lmtrain.train(
        "text.yaml", f"{overrides} train.precision=fp32 train.device=cpu seed={seed}".split()
    )
    model = lmtrain.load(run)

    frequencies = Counter(line.split()[0] for line in lines)
    probabilities = {item.word: item.probability for item in model.predict("", top=99)}
    for name, count in frequencies.items():
        assert probabilities[name] == pytest.approx(count / len(lines), rel=0.15, abs=0.04)

    scores = model.score(lines[:100])
    loss = -sum(score.log_prob for score in scores) / sum(score.tokens for score in scores)
    assert math.exp(loss) < 1.15 * run.test.perplexity

    for sampling_seed in range(1, 21):
        words = model.generate("", 100, seed=sampling_seed).split()
        assert max(len(list(group)) for _, group in groupby(words)) < 10


@torch.no_grad()
def test_copy_head_cannot_continue_loop_of_two_words():
    model, config = build_small_model(*RECIPE_MODEL_OVERRIDES.split())
    model.eval().copy_head.sentinel_bias.fill_(-20)
    input_ids = torch.tensor([[7, 7, 7, 8, 7, 8, 7, 8]])
    output, _ = model(input_ids, model.init_state(1, config.eval_context))
    expected = model.head.compute_log_probs(output.hidden_states)
    torch.testing.assert_close(output.compute_log_probs(), expected)


@pytest.mark.usefixtures("tiny_corpus")
def test_logged_loss_excludes_softmax_loss():
    overrides = f"{RECIPE_MODEL_OVERRIDES} train.max_step=1".split()
    runs = [
        lmtrain.train("tiny.yaml", [*overrides, f"model.softmax_loss_weight={w}"]) for w in "01"
    ]
    plain, auxiliary = (read_metrics(run, "train")[0] for run in runs)
    assert auxiliary["loss"] == plain["loss"]
    assert auxiliary["grad_norm"] > plain["grad_norm"]


@pytest.mark.usefixtures("tiny_corpus")
def test_context_dropout_resets_memory_and_history_of_same_columns():
    overrides = "model.copy_len=40 model.mem_len=40 model.context_dropout=0.3 train.max_step=4"
    run = lmtrain.train("tiny.yaml", overrides.split())
    state = Checkpoint.load(run.folder / "last.pt").recurrent_state
    lengths = state["valid_length"].tolist()
    assert (state["histories"][0]["ids"] >= 0).sum(1).tolist() == lengths
    assert {32} < set(lengths) <= {8, 16, 24, 32}
