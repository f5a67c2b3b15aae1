"""The log-uniform sampler, and the sampled softmax's losses and sparse gradients."""

import math

import pytest
import torch
from helpers import VOCAB_SIZE, build_small_model, read_metrics

from lmtrain.models.adaptive import LogUniformSampler

HEAD_OVERRIDES = ["", "model.tied=false model.d_embed=10", "model.cutoffs=[6,20] model.div_val=2"]


def test_sample_frequencies_match_expected_counts():
    sampler = LogUniformSampler(30, sample_count=5)
    counts = torch.cat([sampler.sample_ids((0, step)) for step in range(5000)]).bincount()
    expected = sampler.compute_log_expected_counts().exp()
    torch.testing.assert_close(counts / 5000, expected, rtol=0, atol=0.02)


def test_sample_size_is_close_to_sample_count():
    assert len(LogUniformSampler(267_735, 8192).sample_ids((0,))) == pytest.approx(8192, rel=0.1)


def compute_expected_loss(head, hidden, target, sampled_ids, draw_count):
    """Return one token's sampled loss, computing each logit separately."""
    starts = head.clusters.starts

    def find_cluster(word_id):
        return sum(word_id >= start for start in starts) - 1

    def project_hidden(cluster):
        return hidden @ head.projections[cluster] if head.projections else hidden

    def compute_word_logit(word_id):
        cluster = find_cluster(word_id)
        row = word_id - starts[cluster]
        draw_prob = math.log((word_id + 2) / (word_id + 1)) / math.log(VOCAB_SIZE + 1)
        log_expected_count = math.log(1 - (1 - draw_prob) ** draw_count)
        logit = project_hidden(cluster) @ head.tables[cluster][row] + head.biases[cluster][row]
        return logit - log_expected_count

    def compute_cluster_logits(cluster):
        word_ids = [
            word_id for word_id in {*sampled_ids, target} if find_cluster(word_id) == cluster
        ]
        return list(map(compute_word_logit, word_ids))

    gate_logits = [
        project_hidden(0) @ head.gate_weight[gate] + head.gate_bias[gate]
        for gate in range(len(starts) - 1)
    ]
    first_logits = torch.stack(compute_cluster_logits(0) + gate_logits)
    loss = first_logits.logsumexp(0) - compute_word_logit(target)
    target_cluster = find_cluster(target)
    if target_cluster:
        tail_logits = torch.stack(compute_cluster_logits(target_cluster))
        loss = loss - gate_logits[target_cluster - 1] + tail_logits.logsumexp(0)
    return loss


@pytest.mark.parametrize("sample_count", [1, 6])  # 1 leaves a cluster without samples
@pytest.mark.parametrize("overrides", HEAD_OVERRIDES)
def test_sampled_losses_and_gradients_match_definition(overrides, sample_count, device):
    model, _ = build_small_model(f"model.sample_softmax={sample_count}", *overrides.split())
    head = model.head.to(device)
    for bias in head.biases:
        bias.detach().normal_()
    # Every word is a target, so some targets are also among the negatives.
    targets = torch.arange(2 * VOCAB_SIZE, device=device) % VOCAB_SIZE
    hidden = torch.randn(len(targets), 16, device=device, requires_grad=True)
    sampled_ids = head.sampler.sample_ids((7,))
    actual = head(hidden, targets, sampled_ids=sampled_ids.to(device))
    expected = torch.stack(
        [
            compute_expected_loss(head, vector, target, sampled_ids.tolist(), 2 * sample_count)
            for vector, target in zip(hidden, targets.tolist(), strict=True)
        ]
    )
    torch.testing.assert_close(actual, expected)
    leaves = [hidden, *head.parameters()]
    torch.testing.assert_close(
        [gradient.to_dense() for gradient in torch.autograd.grad(actual.mean(), leaves)],
        list(torch.autograd.grad(expected.mean(), leaves)),
    )


@pytest.mark.parametrize("overrides", HEAD_OVERRIDES)
def test_sampled_loss_with_whole_vocabulary_sampled_matches_full_loss(overrides):
    model, _ = build_small_model("model.sample_softmax=2000", *overrides.split())
    hidden, targets = torch.randn(50, 16), torch.randint(VOCAB_SIZE, (50,))
    actual = model.head(hidden, targets, sampled_ids=model.head.sampler.sample_ids(()))
    torch.testing.assert_close(actual, model.head(hidden, targets))


@pytest.mark.parametrize("tied", [True, False])
def test_sparse_gradients_contain_only_input_target_and_sampled_rows(tied):
    model, config = build_small_model("model.sample_softmax=3", f"model.tied={tied}")
    sampled_ids = model.head.sampler.sample_ids((1,))
    output, _ = model(torch.tensor([[30, 31]]), model.init_state(1, config.train_context))
    output.compute_token_losses(torch.tensor([[31, 32]]), sampled_ids=sampled_ids).sum().backward()
    input_rows, head_rows = {30, 31}, {31, 32, *sampled_ids.tolist()}
    for table, rows in ((model.embedding.tables[0], input_rows), (model.head.tables[0], head_rows)):
        actual_rows = set(table.grad.coalesce().indices()[0].tolist())
        assert actual_rows == (input_rows | head_rows if tied else rows)
    sparse_parameters = {parameter for parameter in model.parameters() if parameter.grad.is_sparse}
    assert sparse_parameters == set(model.get_sparse_parameters().values())


@pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")
@pytest.mark.parametrize(("kind", "learning_rate"), [("sgd", 2), ("adam", 0.02), ("adagrad", 0.05)])
def test_training_with_sampled_softmax_reaches_low_perplexity(run_cli, kind, learning_rate, device):
    run_cli(
        "train --config tiny.yaml --work-dir run model.sample_softmax=5 model.cutoffs=[] "
        f"model.div_val=1 optimizer.kind={kind} optimizer.lr={learning_rate} train.max_step=200 "
        f"train.eval_interval=100 train.device={device}"
    )
    min_perplexity = 20 ** (1 / 6)  # 1 of a line's 6 tokens is uniform over 20 words
    assert min_perplexity < read_metrics("run", "test")[0]["perplexity"] < 6
