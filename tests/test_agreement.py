"""predict, score, generate and eval give the same probabilities, for every backbone and head."""

import math
import random
from pathlib import Path

import pytest
import torch
from helpers import ATTENTION_KINDS, RECIPE_OVERRIDES

import lmtrain as api

# Large weights make the outputs sensitive to any difference in context.
BASE_OVERRIDES = "train.max_step=1 model.init_std=0.3 model.proj_init_std=0.3 train.bptt=5"
CONTEXT_OVERRIDES = [
    "",
    "model.ext_len=3 model.pre_lnorm=true",
    "model.ext_len=7 model.mem_len=0",
    "model.same_length=true",
    "model.mem_len=0",
    "model.mem_len=0 eval.stride=1",
]
CACHE_OVERRIDES = "eval.cache_size=7 eval.cache_sharpness=4 eval.cache_weight=0.3"
MODEL_OVERRIDES = [
    *(
        f"model.attention={kind} {context}"
        for kind in ATTENTION_KINDS
        for context in CONTEXT_OVERRIDES
    ),
    *(f"model.attention={kind} model.clamp_len=3 eval.mem_len=9" for kind in ATTENTION_KINDS[:3]),
    "model.kind=transformer",
    "model.kind=transformer model.pre_lnorm=true eval.stride=5",
    "model.cutoffs=[] model.tied=false",
    "model.sample_softmax=5",
    "data.eos=false",
    CACHE_OVERRIDES,
    RECIPE_OVERRIDES,
    f"{RECIPE_OVERRIDES} {CACHE_OVERRIDES} model.ext_len=2",
    f"model.kind=transformer model.copy_len=3 model.final_norm=true {CACHE_OVERRIDES}",
]
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def train_and_load_model(overrides="", device="cpu"):
    run = api.train("tiny.yaml", f"{BASE_OVERRIDES} {overrides}".split())
    return api.load(run, {"train.device": device})


def generate_line(word_count, rng):
    return " ".join(f"w{rng.randrange(3, 20)}" for _ in range(word_count))


def list_surprisals(scores):
    return [word.surprisal for score in scores for word in score.words]


def assert_predict_and_evaluate_match_score(model, line):
    words, score = line.split(), model.score(line, per_word=True)
    predicted_surprisals = []
    for index, word in enumerate(words):
        predictions = model.predict(" ".join(words[:index]), 999)
        probs = {prediction.word: prediction.probability for prediction in predictions}
        assert sum(probs.values()) < 1 + 1e-5
        predicted_surprisals.append(-math.log2(probs[word]))
    assert predicted_surprisals == pytest.approx(list_surprisals([score])[: len(words)], abs=1e-4)

    Path("line.txt").write_text(line)
    result = model.evaluate(text="line.txt")
    assert result.tokens == score.tokens
    assert result.loss == pytest.approx(-score.log_prob / score.tokens, abs=1e-5)


def assert_greedy_generation_matches_predict(model):
    """`stream` reuses its key-value cache, whereas each `predict` reads the whole text again."""
    text = "w3 w4"
    for token_text in model.stream(text, 18, temperature=0):
        top_words = [prediction.word for prediction in model.predict(text, 2)]
        if text.endswith("\n" * 3):  # generation bans a fourth consecutive <eos>
            top_words = [word for word in top_words if word != "<eos>"]
        assert (token_text.strip() or "<eos>") == top_words[0]
        text += token_text


def assert_scoring_modes_agree(model, lines):
    batched = list_surprisals(model.score(lines, per_word=True))
    unbatched = list_surprisals(model.score(line, per_word=True) for line in lines)
    assert batched == pytest.approx(unbatched, abs=1e-4)

    Path("lines.txt").write_text("\n".join(lines))
    scores = model.score(lines, per_word=True, running_context=True)
    mean_loss = -sum(score.log_prob for score in scores) / sum(score.tokens for score in scores)
    assert mean_loss == pytest.approx(model.evaluate(text="lines.txt").loss, abs=1e-5)
    portions = model.score_portions([[line] for line in lines], per_word=True, running_context=True)
    incremental = list_surprisals(score for (score,) in portions)
    assert incremental == pytest.approx(list_surprisals(scores), abs=1e-4)
    assert list_surprisals(scores) != pytest.approx(batched, abs=1e-2)


@pytest.mark.parametrize("overrides", MODEL_OVERRIDES)
def test_predict_score_generate_and_evaluate_agree(overrides, device):
    model, rng = train_and_load_model(overrides, device), random.Random(0)
    assert_predict_and_evaluate_match_score(model, generate_line(23, rng))
    assert_greedy_generation_matches_predict(model)
    lines = [generate_line(word_count, rng) for word_count in (4, 0, 17, 5, 1, 0, 10, 6, 9)]
    assert_scoring_modes_agree(model, lines)


def test_evaluate_on_text_file_matches_split():
    run = api.train("tiny.yaml", BASE_OVERRIDES.split())
    model = api.load(run)
    assert model.evaluate() == run.test
    assert model.evaluate(text="corpus/test.txt").loss == pytest.approx(run.test.loss, rel=1e-6)


@pytest.mark.parametrize("overrides", ["model.kind=transformer", "model.mem_len=0"])
def test_predict_without_memory_uses_context_across_segment_boundaries(overrides):
    model = train_and_load_model(overrides)
    for prefix_length in range(12):
        prefix = "w3 " * prefix_length
        assert model.predict(f"{prefix}w4 w5") != model.predict(f"{prefix}w9 w5")


@pytest.mark.parametrize("overrides", ["", "model.kind=transformer"])
def test_generation_reads_one_token_per_pass_except_at_segment_ends(overrides):
    model, input_lengths = train_and_load_model(f"{overrides} eval.bptt=20"), []
    model.module.body.register_forward_pre_hook(
        lambda _, inputs: input_lengths.append(inputs[0].shape[1])
    )
    token_count = len(list(model.stream("", 100, seed=0)))
    assert len(input_lengths) == token_count
    assert sum(input_lengths) < 4.5 * token_count
    assert input_lengths.count(1) > 0.75 * token_count


@pytest.mark.parametrize("kind", ["transformer_xl", "transformer"])
@pytest.mark.parametrize(
    "head_overrides",
    ["model.cutoffs=[]", "model.cutoffs=[3]", "model.cutoffs=[] model.sample_softmax=4"],
)
def test_greedy_generation_reproduces_periodic_training_text(kind, head_overrides):
    period = "one two three four five six seven "
    Path("periodic.txt").write_text(period * 200)
    overrides = f"model.kind={kind} {head_overrides} model.div_val=1 model.dropout=0"
    run = api.train("tiny.yaml", f"{overrides} data.source=periodic.txt train.max_step=60".split())
    assert api.load(run).generate("one two", 68, temperature=0) == (period * 10).strip()


def test_inference_uses_modified_weights_and_restores_training_mode():
    model = train_and_load_model()
    with torch.no_grad():
        model.module.head.biases[0][model.vocabulary.index("<eos>")] = 100
    model.module.train()
    assert model.predict("w3")[0].probability == pytest.approx(1)
    assert model.generate("", 2, seed=0).count("\n") == 6  # at most 3 <eos> precede each word
    assert model.module.training
