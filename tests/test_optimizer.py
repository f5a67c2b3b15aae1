"""Parameter groups, clipping, skipped steps, weight decay and Muon."""

import copy

import pytest
import torch
from helpers import VOCAB_SIZE, assert_identical, build_small_model

from lmtrain.optim.muon import Muon, orthogonalize_matrices
from lmtrain.optim.optimizers import Optimizer
from lmtrain.optim.precision import Precision

OPTIMIZER_KINDS = ["sgd", "adam", "adagrad", "adamw", "muon"]
SAMPLED_SOFTMAX = "model.sample_softmax=4"


class OptimizerHarness:
    """A seeded model, its optimizer and one batch."""

    def __init__(self, overrides, precision="fp32", loss_scale="dynamic", device="cpu"):
        self.model, self.config = build_small_model("model.dropout=0", *overrides.split())
        self.model.to(device)
        self.precision = Precision(precision, loss_scale, torch.device(device))
        self.optimizer = Optimizer(self.model, self.config, self.precision)
        self.tokens = torch.randint(VOCAB_SIZE, (3, 9)).to(device)

    def compute_gradients(self):
        model, sampler = self.model, self.model.head.sampler
        sampled_ids = sampler.sample_ids(()).to(model.device) if sampler else None
        output, _ = model(self.tokens[:, :-1], model.init_state(3, self.config.train_context))
        losses = output.compute_token_losses(self.tokens[:, 1:], sampled_ids=sampled_ids)
        losses.mean().backward(self.precision.scale)

    def update_weights(self, learning_rate):
        """Return the gradient norm before clipping."""
        return self.optimizer.step(torch.tensor(learning_rate, device=self.model.device))

    def copy_weights(self):
        return copy.deepcopy(self.model.state_dict())

    def copy_weights_and_optimizer_state(self):
        return self.copy_weights(), copy.deepcopy(self.optimizer.state_dict())


@pytest.mark.parametrize("kind", OPTIMIZER_KINDS)
@pytest.mark.parametrize(
    "overrides",
    [
        "model.attention=learned_relative model.cutoffs=[6,20] model.d_embed=8",
        SAMPLED_SOFTMAX,
        f"{SAMPLED_SOFTMAX} model.tied=false model.cutoffs=[6,20] model.div_val=2",
        # A feed-forward weight has the shape of the word table.
        f"{SAMPLED_SOFTMAX} model.kind=transformer model.d_inner={VOCAB_SIZE}",
    ],
)
def test_step_updates_every_parameter_through_exactly_one_group(kind, overrides):
    harness = OptimizerHarness(f"optimizer.kind={kind} {overrides}")
    parameters = dict(harness.model.named_parameters())
    torch_groups = [
        torch_group
        for group in harness.optimizer.groups
        for torch_group in group.optimizer.param_groups
    ]
    grouped_ids = [id(parameter) for group in torch_groups for parameter in group["params"]]
    assert sorted(grouped_ids) == sorted(map(id, parameters.values()))
    expected_rates = {"adamw": [0.5, 0.5], "muon": [0.5, 0.25, 0.25]}.get(kind, [0.5])
    if kind == "muon" and "model.kind=transformer" in overrides:
        expected_rates.pop()  # no parameter has the role OTHER_MATRIX
    if SAMPLED_SOFTMAX in overrides:
        expected_rates.append(1.0 if kind == "sgd" else expected_rates[-1])

    initial_weights = harness.copy_weights()
    harness.compute_gradients()
    harness.update_weights(learning_rate=0.5)
    for name, parameter in parameters.items():
        assert not torch.equal(parameter, initial_weights[name]), name
        assert parameter.grad is None, name
    assert [float(group["lr"]) for group in torch_groups] == expected_rates


@pytest.mark.parametrize("max_norm", [0, 0.5, 1000])
@pytest.mark.parametrize(("precision", "loss_scale"), [("fp32", "dynamic"), ("fp16", 512.0)])
def test_step_unscales_gradients_then_clips_global_norm(max_norm, precision, loss_scale, device):
    overrides = f"{SAMPLED_SOFTMAX} optimizer.kind=sgd optimizer.momentum=0.9 train.clip={max_norm}"
    harness = OptimizerHarness(overrides, precision, loss_scale, device)
    initial_weights = harness.copy_weights()
    harness.compute_gradients()
    parameters = dict(harness.model.named_parameters())
    unscaled_gradients = {
        name: parameter.grad.to_dense() / (harness.precision.loss_scale or 1)
        for name, parameter in parameters.items()
    }
    norm = torch.cat([gradient.flatten() for gradient in unscaled_gradients.values()]).norm()
    assert 0.5 < norm < 1000
    torch.testing.assert_close(harness.update_weights(learning_rate=0.1), norm)
    clip_factor = 0.5 / norm if max_norm == 0.5 else 1
    for name, parameter in parameters.items():
        step_size = 0.1 * (2 if "tables" in name else 1) * clip_factor
        expected = initial_weights[name] - step_size * unscaled_gradients[name]
        torch.testing.assert_close(parameter, expected)


@pytest.mark.parametrize("kind", OPTIMIZER_KINDS)
@pytest.mark.parametrize("parameter_name", ["embedding.tables.0", "head.biases.0"])
def test_step_with_overflow_in_one_group_skips_all_groups(kind, parameter_name, device):
    harness = OptimizerHarness(f"{SAMPLED_SOFTMAX} optimizer.kind={kind}", "fp16", device=device)
    harness.compute_gradients()
    assert harness.update_weights(learning_rate=0.1).isfinite()
    expected = harness.copy_weights_and_optimizer_state()
    harness.compute_gradients()
    harness.model.get_parameter(parameter_name).grad *= torch.inf
    assert not harness.update_weights(learning_rate=0.1).isfinite()
    assert_identical(harness.copy_weights_and_optimizer_state(), expected)
    assert harness.precision.loss_scale == 2**15


@pytest.mark.parametrize("kind", ["sgd optimizer.momentum=0.9", "adam", "adagrad"])
def test_skipped_first_step_does_not_affect_next_step(kind, device):
    actual, expected = (OptimizerHarness(f"optimizer.kind={kind}", device=device) for _ in range(2))
    actual.compute_gradients()
    actual.model.head.biases[0].grad *= torch.nan
    actual.update_weights(learning_rate=0.1)
    for harness in (actual, expected):
        harness.compute_gradients()
        harness.update_weights(learning_rate=0.1)
    torch.testing.assert_close(
        actual.copy_weights_and_optimizer_state(), expected.copy_weights_and_optimizer_state()
    )


def test_step_on_mps_clips_and_skips_outside_fused_kernel(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    harness = OptimizerHarness("optimizer.kind=sgd train.clip=0.5")
    initial_weights = harness.copy_weights()
    for gradient_factor in (torch.nan, 1):
        harness.compute_gradients()
        harness.model.head.biases[0].grad *= gradient_factor
        harness.update_weights(learning_rate=1.0)
    weight_changes = [
        (parameter - initial_weights[name]).flatten()
        for name, parameter in harness.model.named_parameters()
    ]
    assert torch.cat(weight_changes).norm().item() == pytest.approx(0.5, rel=1e-4)
    assert not hasattr(harness.optimizer.groups[0].optimizer, "found_inf")


@pytest.mark.parametrize("cluster_overrides", ["", "model.cutoffs=[6,20] model.div_val=2"])
def test_sparse_sgd_update_of_untied_embedding_matches_dense_update(cluster_overrides):
    overrides = f"optimizer.kind=sgd model.tied=false train.clip=0.1 {cluster_overrides}"
    sparse = OptimizerHarness(overrides)
    dense = OptimizerHarness(f"{overrides} optimizer.momentum=0.5")
    for harness in (sparse, dense):
        harness.compute_gradients()
        assert harness.model.embedding.tables[0].grad.is_sparse == (harness is sparse)
        harness.update_weights(learning_rate=2.0)  # momentum does not affect the first step
    torch.testing.assert_close(sparse.model.state_dict(), dense.model.state_dict())


def test_muon_updates_match_torch_muon():
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in [(8, 20), (20, 8), (8, 20), (12, 24)]]
    actual_weights, expected_weights = (
        [torch.nn.Parameter(weight.clone()) for weight in initial_weights] for _ in range(2)
    )
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.3}
    optimizers = (
        Muon(actual_weights, **options, dtype=torch.float32),
        torch.optim.Muon(expected_weights, **options),
    )
    for _ in range(4):
        for actual, expected in zip(actual_weights, expected_weights, strict=True):
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, initial in zip(
        actual_weights, expected_weights, initial_weights, strict=True
    ):
        # torch.optim.Muon orthogonalizes in bf16.
        assert (actual - expected).norm() < 0.02 * (expected - initial).norm()


def test_orthogonalize_matrices_maps_singular_values_near_one_and_preserves_zero():
    torch.manual_seed(0)
    matrices = torch.randn(3, 30, 10) * torch.tensor([1e-6, 1e6, 0])[:, None, None]
    singular_values = torch.linalg.svdvals(orthogonalize_matrices(matrices, torch.float32))
    assert 0.6 < singular_values[:2].min() < singular_values[:2].max() < 1.3
    assert not singular_values[2].any()


@pytest.mark.parametrize(("kind", "expected_count"), [("transformer_xl", 6), ("transformer", 4)])
def test_muon_group_contains_only_layer_matrices(kind, expected_count):
    overrides = f"optimizer.kind=muon model.n_layer=1 model.copy_len=4 model.kind={kind}"
    names = OptimizerHarness(overrides).optimizer.groups[0].parameters
    assert len(names) == expected_count
    assert all(".layers.0." in name for name in names)


@pytest.mark.parametrize("kind", ["adamw", "muon optimizer.adamw_factor=1"])
@pytest.mark.parametrize("overrides", ["", SAMPLED_SOFTMAX])
def test_weight_decay_applies_to_matrices_and_tables_but_not_vectors(kind, overrides):
    weights_by_decay = {}
    for decay in (0, 0.5):
        harness = OptimizerHarness(
            f"optimizer.kind={kind} optimizer.weight_decay={decay} {overrides}"
        )
        initial_weights = harness.copy_weights()
        harness.compute_gradients()
        harness.update_weights(learning_rate=0.1)
        weights_by_decay[decay] = harness.copy_weights()
    for name, weight in initial_weights.items():
        difference = weights_by_decay[0][name] - weights_by_decay[0.5][name]
        torch.testing.assert_close(difference, 0.05 * weight * (weight.ndim > 1))
