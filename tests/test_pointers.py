"""The copy head and the neural cache: against their definitions, and through the CLI."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    RECIPE_MODEL_OVERRIDES,
    RECIPE_OVERRIDES,
    VOCAB_SIZE,
    build_small_model,
    read_metrics,
    send_sigint,
)

import lmtrain as api
from lmtrain.inference import cache_tuning
from lmtrain.inference.generation import IncrementalDecoder
from lmtrain.models.pointers import NeuralCache
from lmtrain.ops import dispatch
from lmtrain.ops.pointer_attention import PointerAttention
from lmtrain.training import trainer

TRAIN = "train --config tiny.yaml --work-dir"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def sum_weights_by_word(scores, word_ids):
    weights = torch.zeros(VOCAB_SIZE, dtype=torch.float64)
    for score, word_id in zip(scores, word_ids, strict=True):
        weights[word_id] += score.exp()
    return weights


def compute_expected_probs(model, cache, input_ids, hidden):
    """Return the distribution after the last of `input_ids`, from the pointers' definitions."""
    last_index, head = len(input_ids) - 1, model.copy_head
    probs = model.head.compute_log_probs(hidden[last_index]).exp()
    if head:
        indices = range(max(1, last_index + 1 - head.size), last_index + 1)
        indices = [index for index in indices if input_ids[index] not in input_ids[-2:]]
        query = head.query(hidden[last_index]) * head.sharpness / math.sqrt(8)
        scores = [
            query @ (head.query(hidden[index - 1]) + head.key(hidden[index]))
            - head.recency * math.log(last_index - index + 8)
            for index in indices
        ]
        sentinel_weight = (hidden[last_index] @ head.sentinel + head.sentinel_bias).exp()
        weights = sentinel_weight * probs + sum_weights_by_word(scores, input_ids[indices])
        probs = weights / weights.sum()
    if cache and last_index:
        indices = range(max(1, last_index + 1 - cache.size), last_index + 1)
        scores = [
            cache.sharpness * torch.cosine_similarity(hidden[last_index], hidden[index - 1], 0)
            for index in indices
        ]
        weights = sum_weights_by_word(scores, input_ids[indices])
        probs = (1 - cache.weight) * probs + cache.weight * weights / weights.sum()
    return probs


@pytest.mark.parametrize("bptt", [1, 4, 30])
@pytest.mark.parametrize(("copy_len", "cache_size"), [(1, 0), (6, 0), (0, 1), (0, 7), (9, 5)])
@torch.no_grad()
def test_pointer_losses_and_distributions_match_definition(copy_len, cache_size, bptt):
    overrides = f"model.copy_len={copy_len} model.cutoffs=[3] model.mem_len=30 train.bptt={bptt}"
    model, config = build_small_model(*overrides.split())
    model.double().eval()
    if copy_len:
        model.copy_head.sentinel.normal_(std=0.3)
        model.copy_head.sentinel_bias.zero_()
    cache = NeuralCache(cache_size, 5.0, 0.3) if cache_size else None
    tokens, context = torch.randint(6, (1, 19)), config.eval_context
    input_ids, targets = tokens[:, :-1], tokens[:, 1:]
    hidden, _, _ = model.body(
        model.embedding(input_ids), model.init_state(1, context, max_slot_count=0)
    )
    expected_probs = torch.stack(
        [
            compute_expected_probs(model, cache, input_ids[0, :end], hidden[0])
            for end in range(1, 19)
        ]
    )

    state, segment_losses = model.init_state(1, context, neural_cache=cache), []
    for start in range(0, 18, bptt):
        output, state = model(input_ids[:, start : start + bptt], state)
        segment_losses.append(output.compute_token_losses(targets[:, start : start + bptt])[0])
    expected_losses = -expected_probs[range(18), targets[0]].log()
    torch.testing.assert_close(torch.cat(segment_losses), expected_losses)

    decoder = IncrementalDecoder(model, config, cache)
    for word_id, expected in zip(input_ids[0].tolist(), expected_probs, strict=True):
        output = decoder.predict_next_token([word_id])
        torch.testing.assert_close(output.compute_log_probs()[0, 0].exp(), expected)
        clusters = output.split_by_cluster()
        cluster_probs = [cluster.compute_log_probs().exp().numpy() for cluster in clusters]
        assert np.concatenate(cluster_probs) == pytest.approx(expected.numpy())
        # Rejection sampling is exact only if `log_mass` is an upper bound.
        for cluster, probs in zip(clusters, cluster_probs, strict=True):
            assert math.exp(cluster.log_mass) > probs.sum() - 1e-9


@pytest.mark.parametrize("cache", [None, NeuralCache(8, 5.0, 0.3)])
def test_token_losses_over_all_targets_form_distribution(cache, device):
    """If a target leaked into its own prediction, the probabilities would sum to more than 1."""
    model, config = build_small_model(*RECIPE_MODEL_OVERRIDES.split(), "model.cutoffs=[6]")
    model.to(device).eval().copy_head.sentinel_bias.data.zero_()
    input_ids = torch.randint(9, (1, 12)).to(device).expand(VOCAB_SIZE, -1)
    targets = torch.arange(VOCAB_SIZE, device=device)[:, None].expand(-1, 12)
    state = model.init_state(VOCAB_SIZE, config.eval_context, neural_cache=cache)
    output, _ = model(input_ids, state)
    probs = (-output.compute_token_losses(targets)).exp()
    torch.testing.assert_close(probs.sum(0).cpu(), torch.ones(12))


@pytest.mark.parametrize(("uses_bf16", "tolerance"), [(False, 1e-5), (True, 0.03)])
@pytest.mark.parametrize("word_count", [4, 5, 40])
def test_cpu_target_probs_and_gradients_match_reference(
    word_count, uses_bf16, tolerance, monkeypatch
):
    torch.manual_seed(word_count)
    key_count = word_count + 1
    query, new_keys, bias, sentinel_scores = leaves = [
        (0.5 * torch.randn(shape)).requires_grad_()
        for shape in ((3, 5, 8), (3, min(6, key_count), 8), (5, key_count), (3, 5))
    ]
    word_ids, targets = (torch.randint(4, (3, length)) * 70_000 for length in (word_count, 5))
    old_keys = torch.randn(3, key_count - new_keys.shape[1], 8)
    output_gradient = torch.randn(2, 3, 5)
    masks = torch.rand(3, word_count) < 0.2, torch.randint(-1, 4, (3, 5, 2)) * 70_000

    def compute_probs_and_gradients():
        keys = torch.cat([old_keys, new_keys], 1)
        attention = PointerAttention(query, keys, new_keys, bias, sentinel_scores, word_ids, *masks)
        probs = torch.stack(attention.compute_target_probs(targets))
        return probs, *torch.autograd.grad((probs * output_gradient).sum(), leaves)

    with torch.autocast("cpu", enabled=uses_bf16):
        actual = compute_probs_and_gradients()
    monkeypatch.setattr(dispatch, "should_use_cpu_kernel", lambda _: False)
    torch.testing.assert_close(actual, compute_probs_and_gradients(), atol=tolerance, rtol=0)


@pytest.fixture
def corpus_with_repeated_phrases(tiny_corpus):
    """Write lines that repeat four random words four times, which only a pointer can predict."""
    rng = random.Random(0)
    for split, line_count in (("train", 150), ("valid", 15), ("test", 15)):
        phrases = ("".join(f"w{rng.randrange(60)} " for _ in range(4)) for _ in range(line_count))
        (tiny_corpus / f"{split}.txt").write_text("".join(phrase * 4 + "\n" for phrase in phrases))


@pytest.mark.usefixtures("corpus_with_repeated_phrases")
def test_copy_head_halves_perplexity_but_stays_above_entropy_bound():
    overrides = f"{RECIPE_OVERRIDES} train.max_step=60 optimizer.lr=0.04 model.dropout=0"
    run = api.train("tiny.yaml", overrides.split())
    baseline = api.train("tiny.yaml", overrides.replace("copy_len=9", "copy_len=0").split())
    min_perplexity = 60 ** (4 / 17)  # 4 of a line's 17 tokens are uniform over 60 words
    assert min_perplexity < run.test.perplexity < 0.5 * baseline.test.perplexity


@pytest.mark.usefixtures("corpus_with_repeated_phrases")
def test_cache_tuning_minimizes_validation_loss_and_ignores_test_split(run_cli):
    run_cli(f"{TRAIN} run eval.cache_size=8")
    tuned_settings = torch.load("run/best.pt")["cache"]

    def compute_validation_loss(sharpness, weight):
        overrides = {"eval.cache_sharpness": sharpness, "eval.cache_weight": weight}
        return api.evaluate("run", overrides, split="valid").loss

    tuned_loss = api.evaluate("run", split="valid").loss
    assert tuned_loss == compute_validation_loss(**tuned_settings)
    assert tuned_loss < read_metrics("run", "valid")[-1]["loss"]
    for sharpness in cache_tuning._CACHE_SHARPNESS_GRID:
        assert tuned_loss <= compute_validation_loss(sharpness, tuned_settings["weight"])
    for weight in cache_tuning._CACHE_WEIGHT_GRID:
        assert tuned_loss <= compute_validation_loss(tuned_settings["sharpness"], weight)
    Path("corpus/test.txt").write_text(" ".join(f"w{index}" for index in range(60)))
    run_cli(f"{TRAIN} other eval.cache_size=8")
    assert torch.load("other/best.pt")["cache"] == tuned_settings


@pytest.mark.usefixtures("corpus_with_repeated_phrases")
def test_train_with_cache_reports_cached_result_separately(run_cli):
    baseline_output = run_cli(f"{TRAIN} baseline")
    cached_output = run_cli(f"{TRAIN} cached eval.cache_size=2000")
    assert cached_output.out == baseline_output.out
    expected_losses = [record["loss"] for record in read_metrics("baseline")]
    assert [record["loss"] for record in read_metrics("cached")] == expected_losses
    cached_summary = run_cli("eval --ckpt baseline eval.cache_size=2000").out
    assert "with a cache of 2,000 |" in cached_summary
    assert cached_summary in cached_output.err
    assert cached_summary in Path("cached/train.log").read_text()
    cached_record = json.loads(run_cli("eval --ckpt cached --json").out)
    assert cached_record == read_metrics("cached", "test")[0]["with_cache"]
    assert cached_record["loss"] < read_metrics("baseline", "test")[0]["loss"]


@pytest.mark.parametrize(
    "command",
    ["eval --json", "score corpus/test.txt", "score corpus/test.txt --json", "predict w3 --json"],
)
def test_command_output_includes_cache_size_when_cache_is_enabled(run_cli, command):
    run_cli(f"{TRAIN} run")
    baseline_output = run_cli(f"{command} --ckpt run")
    cached_lines = run_cli(f"{command} --ckpt run eval.cache_size=77").out.splitlines()
    assert "cache" not in baseline_output.out.replace('"cache_size": 0', "") + baseline_output.err
    assert "cache_size" in cached_lines[0]
    assert all("77" in line for line in cached_lines[1:] or cached_lines)


@pytest.mark.parametrize("command", ["eval --json", "eval --text other.txt", "score other.txt"])
def test_cache_settings_are_tuned_on_demand_as_at_run_end(run_cli, command):
    Path("other.txt").write_text("w3 w4 w9 w3 w4 w9\n")
    run_cli(f"{TRAIN} run eval.cache_size=9")
    assert torch.load("run/last.pt")["cache"] is None
    assert torch.load("run/last.pt")["step"] == torch.load("run/best.pt")["step"]
    output = run_cli(f"{command} --ckpt run/last.pt")
    assert output.out == run_cli(f"{command} --ckpt run").out
    assert "Tuned the neural cache on the validation split" in output.err


def test_cache_without_settings_or_validation_text_fails_and_names_keys(run_cli):
    run_cli(f"{TRAIN} run")
    shutil.copy("run/last.pt", "model.pt")
    command = "generate --ckpt model.pt eval.cache_size=9"
    assert "eval.cache_sharpness=" in run_cli(command, expected_status=2).err
    output = run_cli(f"{command} eval.cache_sharpness=9 eval.cache_weight=0.1")
    assert "Using a neural cache of 9 tokens." in output.err
    output = run_cli("eval --ckpt run eval.cache_weight=0.1", expected_status=2)
    assert "eval.cache_size" in output.err


def test_interrupt_during_cache_tuning_saves_no_settings_until_resume(run_cli, monkeypatch):
    def tune_after_sigint(*arguments):
        send_sigint()
        return cache_tuning.tune_neural_cache(*arguments)

    run_cli(f"{TRAIN} uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "tune_neural_cache", tune_after_sigint)
        run_cli(f"{TRAIN} run", expected_status=130)
    assert torch.load("run/best.pt")["cache"] is None
    run_cli("resume --restart-dir run")
    assert torch.load("run/best.pt")["cache"] == torch.load("uninterrupted/best.pt")["cache"]


@pytest.mark.parametrize("override", ["data.source=moved", "train.batch_chunk=2"])
def test_resume_of_finished_run_preserves_tuned_cache_settings(run_cli, override):
    run_cli(f"{TRAIN} run")
    expected = run_cli("eval --ckpt run eval.cache_size=9").out
    shutil.copytree("corpus", "moved")
    run_cli(f"resume --restart-dir run {override}")
    assert run_cli("eval --ckpt run eval.cache_size=9").out == expected


def test_divergence_with_copy_head_is_detected_before_saving(run_cli):
    run_cli(f"{TRAIN} run {RECIPE_MODEL_OVERRIDES}")
    checkpoint_bytes = Path("run/last.pt").read_bytes()
    command = "resume --restart-dir run optimizer.lr=1000 train.max_step=20"
    assert "diverged" in run_cli(command, expected_status=1).err
    assert Path("run/last.pt").read_bytes() == checkpoint_bytes
