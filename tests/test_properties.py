"""Seeded property tests of the probabilities, over random models, contexts and texts."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ATTENTION_KINDS, VOCAB_SIZE, build_small_model, build_split

import lmtrain
from lmtrain.inference.evaluation import evaluate_split
from lmtrain.models.pointers import NeuralCache


def sample_overrides(rng):
    """Return the overrides of a random backbone, head and context."""
    bptt, mem_len = rng.randint(1, 7), rng.choice([0, 0, 1, 3, 9])
    overrides = [f"train.bptt={bptt}", f"model.copy_len={rng.choice([0, 1, 5, 16])}"]
    overrides += [
        f"model.n_layer={rng.randint(1, 3)}",
        f"model.cutoffs={rng.choice([[], [6, 20]])}",
    ]
    if rng.random() < 0.25:
        overrides, mem_len = [*overrides, "model.kind=transformer"], 0
    else:
        overrides += [
            f"model.attention={rng.choice(ATTENTION_KINDS)}",
            f"model.mem_len={mem_len}",
            f"model.ext_len={rng.choice([0, 0, 2, 8])}",
            f"model.same_length={mem_len > 0 and rng.random() < 0.3}",
        ]
    if not mem_len and rng.random() < 0.5:
        overrides.append(f"eval.stride={rng.randint(1, bptt)}")
    return overrides


def sample_cache(rng):
    return rng.choice([None, NeuralCache(rng.randint(1, 20), sharpness=4.0, weight=0.3)])


@pytest.mark.parametrize("seed", range(60))
def test_perplexity_is_independent_of_batch_size(seed, device):
    rng = random.Random(seed)
    model, config = build_small_model(*sample_overrides(rng))
    model, cache = model.to(device, torch.float64), sample_cache(rng)
    ids = np.random.default_rng(seed).integers(12, size=rng.randint(100, 200), dtype=np.int32) * 3
    split = build_split(ids, start_id=3, unknown_id=0)
    expected, *results = (
        evaluate_split(model, split, config.replace_values({"eval.batch_size": size}), cache=cache)
        for size in (1, rng.randint(2, 4), 64)
    )
    for result in results:
        assert result.loss == pytest.approx(expected.loss, rel=1e-9)
        assert (result.tokens, result.unknown_rate) == (len(ids), expected.unknown_rate)


@pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")
@pytest.mark.parametrize(("seed", "device_count"), [(0, 2), *((seed, 1) for seed in range(1, 6))])
def test_perplexity_is_independent_of_chunks_and_devices(seed, device_count):
    rng = random.Random(seed)
    overrides = [*sample_overrides(rng), "model.div_val=1", "model.dropout=0", "optimizer.kind=sgd"]
    if "model.copy_len=0" not in overrides:
        overrides.append("model.context_dropout=0.3")
    expected = lmtrain.train("tiny.yaml", overrides).test
    changes = [f"train.batch_chunk={rng.randint(2, 4)}", f"eval.batch_size={rng.randint(2, 9)}"]
    actual = lmtrain.train(
        "tiny.yaml", [*overrides, *changes, f"train.devices={device_count}"]
    ).test
    assert actual.loss == pytest.approx(expected.loss, rel=1e-4)


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_distribution_sums_to_one_at_every_context_length(seed, device):
    rng = random.Random(seed)
    overrides = [override for override in sample_overrides(rng) if "stride" not in override]
    model, config = build_small_model(*overrides)
    model, context = model.to(device).eval(), config.eval_context
    state = model.init_state(
        2, context, max_slot_count=rng.choice([0, None]), neural_cache=sample_cache(rng)
    )
    # Few distinct words, so that words repeat, also consecutively.
    ids = torch.randint(5, (2, 41), generator=torch.Generator().manual_seed(seed)).to(device) * 9
    for start in range(0, 40 - context.bptt, context.bptt):
        end = start + context.bptt
        output, state = model(ids[:, max(0, start - context.ext_len) : end], state, context.bptt)
        log_probs, targets = output.compute_log_probs(), ids[:, start + 1 : end + 1]
        assert log_probs.shape[-1] == VOCAB_SIZE
        totals = log_probs.exp().sum(-1)
        torch.testing.assert_close(totals, torch.ones_like(totals))
        expected = -log_probs.gather(-1, targets[..., None])[..., 0]
        torch.testing.assert_close(output.compute_token_losses(targets), expected)


@pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")
@pytest.mark.parametrize("seed", range(10))
def test_score_predict_and_eval_text_agree(seed):
    rng = random.Random(seed)
    overrides = [*sample_overrides(rng), "model.div_val=1", "train.max_step=2"]
    model = lmtrain.load(lmtrain.train("tiny.yaml", [*overrides, "model.init_std=0.3"]))
    words = [rng.choice(["w3", "w4", "w9", "w17", "w20", "unseen"]) for _ in range(40)]
    Path("line.txt").write_text(" ".join(words))
    score = model.score(" ".join(words), per_word=True)
    result = model.evaluate(text="line.txt")
    assert result.penalized_perplexity == pytest.approx(np.exp(-score.log_prob / 41), rel=1e-5)
    for index in rng.sample([index for index, word in enumerate(words) if word != "unseen"], 5):
        predictions = model.predict(" ".join(words[:index]), top=999)
        probability = next(item.probability for item in predictions if item.word == words[index])
        assert -np.log2(probability) == pytest.approx(score.words[index].surprisal, abs=1e-4)
