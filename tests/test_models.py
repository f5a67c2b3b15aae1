"""The backbones, the embedding and the softmax: causality, initialization and structure."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import (
    ATTENTION_KINDS,
    RECIPE_MODEL_OVERRIDES,
    REGULARIZATION_OVERRIDES,
    VOCAB_SIZE,
    build_small_model,
)

from lmtrain.config import registries
from lmtrain.config.resolution import load_config
from lmtrain.config.schema import ContextConfig, ModelConfig
from lmtrain.data.tokenization import Tokenizer
from lmtrain.models.clusters import Clusters
from lmtrain.models.language_model import (
    LanguageModel,
    ParameterRole,
    build_model,
    count_parameters,
)
from lmtrain.models.positions import PositionScheme
from lmtrain.ops import dispatch
from lmtrain.optim.optimizers import OptimizerKind
from lmtrain.optim.schedules import LearningRateSchedule

BACKBONE_OVERRIDES = {
    "transformer": ["model.kind=transformer"],
    "transformer-prenorm": ["model.kind=transformer", "model.pre_lnorm=true"],
    "xl": ["model.mem_len=7", "model.dropatt=0.1"],
    "xl-no-memory": ["model.mem_len=0", "model.pre_lnorm=true"],
    "xl-same-length": ["model.mem_len=4", "model.same_length=true", "model.clamp_len=2"],
    **{
        f"xl-{kind}": [f"model.attention={kind}", "model.mem_len=7"] for kind in ATTENTION_KINDS[1:]
    },
    "xl-extended": ["model.mem_len=3", "model.ext_len=2"],
    "recipe": [
        *RECIPE_MODEL_OVERRIDES.split(),
        *REGULARIZATION_OVERRIDES.split(),
        "model.ext_len=1",
    ],
    "transformer-copy": ["model.kind=transformer", "model.copy_len=20"],
}
HEAD_OVERRIDES = {
    "full": [],
    "full-projected": ["model.d_embed=10", "model.tied=false"],
    "adaptive": ["model.cutoffs=[6,20]"],
    "adaptive-projected": ["model.cutoffs=[6,20]", "model.div_val=2"],
    "sampled": ["model.sample_softmax=8"],
    "sampled-adaptive": ["model.sample_softmax=8", "model.cutoffs=[6,20]", "model.tied=false"],
}


def compute_losses(model, tokens, context, bptt):
    """Return the losses of `tokens[:, 1:]`, computed in segments of `bptt` tokens."""
    torch.manual_seed(1)  # every call draws the same dropout masks
    sampled_ids = None
    if model.training and model.head.sampler:
        sampled_ids = model.head.sampler.sample_ids(()).to(model.device)
    state, segment_losses = model.init_state(len(tokens), context), []
    for start in range(0, tokens.shape[1] - 1, bptt):
        input_ids = tokens[:, max(0, start - context.ext_len) : start + bptt + 1][:, :-1]
        targets = tokens[:, start + 1 : start + bptt + 1]
        output, state = model(input_ids, state, targets.shape[1])
        segment_losses.append(output.compute_token_losses(targets, sampled_ids=sampled_ids))
    return torch.cat(segment_losses, 1)


def build_preset_model(config_name, vocab_size):
    config = load_config(config_name)
    return build_model(config.model, vocab_size, config.train.bptt)


@pytest.mark.parametrize("mode", ["training", "evaluation"])
@pytest.mark.parametrize("head", HEAD_OVERRIDES)
@pytest.mark.parametrize("backbone", BACKBONE_OVERRIDES)
def test_changing_later_tokens_leaves_earlier_losses_unchanged(backbone, head, mode, device):
    model, config = build_small_model(*BACKBONE_OVERRIDES[backbone], *HEAD_OVERRIDES[head])
    model.to(device).train(mode == "training")
    tokens = torch.randint(VOCAB_SIZE, (3, 13)).to(device)
    with torch.set_grad_enabled(mode == "training"):
        original_losses = compute_losses(model, tokens, config.train_context, bptt=6)
        for start in range(2, 13):
            changed_tokens = tokens.clone()
            changed_tokens[:, start:] = (tokens[:, start:] + 17) % VOCAB_SIZE
            losses = compute_losses(model, changed_tokens, config.train_context, bptt=6)
            differences = (losses - original_losses).abs()  # index i belongs to token i + 1
            assert differences[:, : start - 1].max() <= 1e-5
            assert differences[:, start - 1 :].max() > 0.01


@pytest.mark.parametrize("backbone", BACKBONE_OVERRIDES)
def test_batched_losses_match_single_column_losses(backbone):
    model, config = build_small_model(*BACKBONE_OVERRIDES[backbone], *HEAD_OVERRIDES["adaptive"])
    tokens = torch.randint(VOCAB_SIZE, (3, 13))
    actual = compute_losses(model.eval(), tokens, config.train_context, bptt=5)
    expected = [compute_losses(model, ids[None], config.train_context, bptt=5) for ids in tokens]
    torch.testing.assert_close(actual, torch.cat(expected))


@pytest.mark.parametrize("bptt", [1, 3, 5])
def test_segments_with_memory_of_whole_text_match_single_segment(bptt):
    model, config = build_small_model("model.mem_len=12")
    tokens = torch.randint(VOCAB_SIZE, (2, 13))
    expected = compute_losses(model.eval(), tokens, config.train_context, bptt=12)
    with torch.no_grad():
        actual = compute_losses(model, tokens, config.train_context, bptt)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("mem_len", [0, 2, 4, 6, 20])
def test_training_memory_holds_last_mem_len_layer_inputs(mem_len):
    model, _ = build_small_model("model.dropout=0")
    embedded = torch.randn(2, 12, 16)
    state = model.init_state(2, ContextConfig(4, mem_len), max_slot_count=0)
    for segment in embedded.split(4, 1):
        _, layer_memory, valid_length = model.body(segment, state)
        state = replace(state, layer_memory=layer_memory, valid_length=valid_length)
    assert torch.equal(state.layer_memory[0], embedded[:, max(0, 12 - mem_len) :])
    assert state.valid_length.tolist() == [min(12, mem_len)] * 2


@pytest.mark.parametrize("backbone", ["transformer", "transformer-prenorm"])
def test_transformer_outputs_and_gradients_match_torch_encoder(backbone):
    model, config = build_small_model(*BACKBONE_OVERRIDES[backbone], "model.dropout=0")
    embedded = torch.randn(3, 9, 16)

    def compute_encoding(position, index):
        angle = position / 10000 ** (index // 2 * 2 / 16)
        return math.cos(angle) if index % 2 else math.sin(angle)

    position_encodings = torch.tensor(
        [[compute_encoding(position, index) for index in range(16)] for position in range(9)]
    )
    mask = torch.nn.Transformer.generate_square_subsequent_mask(9)
    actual, _, _ = model.body(embedded, model.init_state(3, config.train_context))
    expected = model.body.encoder(embedded + position_encodings, mask)
    torch.testing.assert_close(actual, expected)
    output_gradient, parameters = torch.randn(3, 9, 16), list(model.body.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(actual, parameters, output_gradient),
        torch.autograd.grad(expected, parameters, output_gradient),
    )


def test_transformer_output_variance_with_dropout_matches_torch_encoder():
    model, config = build_small_model("model.kind=transformer", "model.dropout=0.3")
    embedded = torch.randn(1, 6, 16).expand(4000, -1, -1)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(6)
    # The output of the backbone's first dropout is the input of its first layer.
    dropout_outputs = []
    model.body.dropout.register_forward_hook(lambda _, __, output: dropout_outputs.append(output))
    actual, _, _ = model.body(embedded, model.init_state(4000, config.train_context))
    expected = model.body.encoder(dropout_outputs[0], mask)
    assert actual.var(0).mean().item() == pytest.approx(expected.var(0).mean().item(), rel=0.015)


def test_transformer_layers_have_different_initial_weights():
    model, _ = build_small_model("model.kind=transformer")
    first_layer, second_layer = model.body.encoder.layers
    assert not torch.equal(first_layer.linear1.weight, second_layer.linear1.weight)


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("target_limit", [6, VOCAB_SIZE])  # 6 leaves the tail clusters empty
@pytest.mark.parametrize("head", HEAD_OVERRIDES)
def test_head_losses_and_gradients_match_full_distribution(head, target_limit, scale):
    model, _ = build_small_model(*HEAD_OVERRIDES[head])
    hidden = (torch.randn(3, 9, 16) * scale).requires_grad_()
    targets = torch.randint(target_limit, (3, 9))
    log_probs = model.head.compute_log_probs(hidden)
    torch.testing.assert_close(log_probs.exp().sum(-1), torch.ones(3, 9))
    actual, expected = model.head(hidden, targets), -log_probs.gather(2, targets[..., None])[..., 0]
    tolerances = {"rtol": 1e-5, "atol": 1e-5 * scale}
    torch.testing.assert_close(actual, expected, **tolerances)
    leaves = [hidden, *model.head.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(actual.mean(), leaves),
        torch.autograd.grad(expected.mean(), leaves),
        **tolerances,
    )


@pytest.mark.parametrize("kind", ["transformer", "transformer_xl"])
def test_forward_with_odd_d_model_gives_finite_losses(kind):
    model, config = build_small_model(f"model.kind={kind}", "model.d_model=15", "model.n_head=3")
    losses = compute_losses(model, torch.randint(VOCAB_SIZE, (1, 8)), config.train_context, bptt=3)
    assert losses.shape == (1, 7)
    assert losses.isfinite().all()


@pytest.mark.parametrize(
    ("config_name", "vocab_size", "expected"),
    [("wt2-xl", 33_278, 6_657_408), ("wt103-base", 267_735, 151_107_538)],
)
def test_parameter_count_matches_original_transformer_xl(config_name, vocab_size, expected):
    with torch.device("meta"):
        assert count_parameters(build_preset_model(config_name, vocab_size)) == expected


def test_wt103_large_parameter_count_matches_formula():
    with torch.device("meta"):
        model = build_preset_model("wt103-large", 267_735)
    backbone_size = 18 * (5 * 1024**2 + 2 * 1024 * 4096 + 4096 + 5 * 1024) + 2 * 1024
    table_size = 20_000 * 1024 + 20_000 * 256 + 160_000 * 64 + 67_735 * 16
    projection_size = 1024 * (2 * 1024 + 256 + 64 + 16)  # the first cluster's is not tied
    bias_size, gate_size = 267_735, 3 * 1025
    expected = backbone_size + table_size + projection_size + bias_size + gate_size
    assert count_parameters(model) == expected


@pytest.mark.parametrize("attention", ATTENTION_KINDS)
def test_uniform_init_applies_to_every_backbone_weight(attention):
    model, _ = build_small_model(f"model.attention={attention}", "model.init=uniform")
    for name, parameter in model.body.named_parameters():
        if name.endswith((".bias", ".biases")):
            assert not parameter.any(), name
        elif "norm" not in name:
            assert 0.07 < parameter.abs().max() <= 0.1, name


def test_wt2_tutorial_initializes_untied_tables_within_init_range():
    model = build_preset_model("wt2-tutorial", 1000)
    for table in (model.embedding.tables[0], model.head.tables[0]):
        assert table.abs().max().item() == pytest.approx(0.1, abs=1e-3)
    assert not torch.equal(model.embedding.tables[0], model.head.tables[0])


def test_wt2_xl_initializes_zero_biases_and_weights_with_configured_std():
    torch.manual_seed(0)
    for name, parameter in build_preset_model("wt2-xl", 11_000).named_parameters():
        if name.endswith((".bias", "gate_bias")) or ".biases." in name:
            assert not parameter.any(), name
        else:
            expected_mean = 1.0 if "norm" in name else 0.0
            expected_std = 0.01 if "projections" in name else 0.02
            actual_std = (parameter - expected_mean).square().mean().sqrt().item()
            assert actual_std == pytest.approx(expected_std, rel=0.2), name


def test_word_dropout_scales_all_occurrences_of_word_equally():
    model, _ = build_small_model("model.word_dropout=0.5", "model.cutoffs=[6]")
    ids = torch.arange(VOCAB_SIZE).repeat(2, 3)
    scales = (model.embedding(ids) / model.embedding.eval()(ids)).view(6, VOCAB_SIZE, -1)
    torch.testing.assert_close(scales, scales[:1, :, :1].expand_as(scales))
    assert scales.round().unique().tolist() == [0, 2]


def test_segment_dropout_draws_one_mask_per_column():
    model, _ = build_small_model("model.dropout=0.5", "model.segment_dropout=true")
    for apply_dropout in (model.body.dropout, model.body.dropout.apply_after_relu):
        masks = apply_dropout(torch.ones(2, 7, 50))
        assert torch.equal(masks, masks[:, :1].expand_as(masks))
        assert not torch.equal(*masks)
        assert masks.unique().tolist() == [0, 2]


@pytest.mark.parametrize("head", ["full", "adaptive-projected"])
def test_initialize_biases_gives_unigram_distribution_for_zero_input(head):
    model, _ = build_small_model(*HEAD_OVERRIDES[head])
    word_counts = torch.rand(VOCAB_SIZE) * 100 + 1
    model.head.initialize_biases(word_counts)
    actual = model.head.compute_log_probs(torch.zeros(16)).exp()
    torch.testing.assert_close(actual, word_counts / word_counts.sum())


@pytest.mark.parametrize(
    ("ids", "capacities"),
    [
        pytest.param([20, 5, 6, 39, 0, 19, 20], (2, 2, 3), id="exact"),
        pytest.param([20, 5, 6, 39, 0, 19, 20], (7, 3, 8), id="padded"),
        pytest.param([20, 5, 6, 39, 0, 19, 20], None, id="computed"),
        pytest.param([7, 19, 6], (0, 3, 0), id="zero-first-and-last"),
        pytest.param([39, 1, 25], (1, 0, 4), id="zero-middle"),
        pytest.param([39, 21, 25], (2, 4, 3), id="padded-without-tokens"),
    ],
)
def test_route_tokens_groups_by_cluster_and_restores_order(ids, capacities):
    clusters, id_tensor = Clusters(ModelConfig(cutoffs=[6, 20]), VOCAB_SIZE), torch.tensor(ids)
    routing = clusters.route_tokens(id_tensor, capacities)
    for cluster, capacity in enumerate(capacities or (2, 2, 4)):
        start, size = clusters.starts[cluster], clusters.sizes[cluster]
        token_indices = routing.token_indices[cluster].tolist()
        row_indices = routing.row_indices[cluster].tolist()
        expected = [index for index, word_id in enumerate(ids) if start <= word_id < start + size]
        assert len(token_indices) == len(row_indices) == capacity
        assert token_indices[: len(expected)] == expected
        assert all(0 <= row < size for row in row_indices)
        if expected:  # a padding slot must add no row to a sparse gradient
            assert set(row_indices) == {ids[index] - start for index in expected}
    ids_by_cluster = list(map(torch.add, routing.row_indices, clusters.starts))
    assert routing.restore_token_order(ids_by_cluster).tolist() == ids


@pytest.mark.parametrize(
    ("overrides", "expected_suffixes"),
    [
        (
            "model.attention=learned_relative",
            [
                "query.weight",
                "key_value.weight",
                "output.weight",
                "expand.weight",
                "contract.weight",
            ],
        ),
        (
            "model.kind=transformer",
            ["in_proj_weight", "out_proj.weight", "linear1.weight", "linear2.weight"],
        ),
    ],
)
def test_parameter_roles_separate_hidden_matrices_other_matrices_and_vectors(
    overrides, expected_suffixes
):
    model, _ = build_small_model(
        overrides, "model.copy_len=4", *HEAD_OVERRIDES["adaptive-projected"]
    )
    roles = model.get_parameter_roles()
    assert len(roles) == len(list(model.parameters()))
    for name, parameter in model.named_parameters():
        expected = ParameterRole.OTHER_MATRIX if parameter.ndim > 1 else ParameterRole.VECTOR
        if name.startswith("body.") and name.endswith(tuple(expected_suffixes)):
            expected = ParameterRole.HIDDEN_MATRIX
        assert roles[parameter] is expected, name
    assert list(roles.values()).count(ParameterRole.HIDDEN_MATRIX) == 2 * len(expected_suffixes)


@pytest.mark.parametrize("uses_cpu_kernels", [True, False])
@pytest.mark.parametrize("allows_sparse_gradients", [True, False])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("head", ["adaptive", "sampled"])
def test_sparse_table_role_matches_gradient_layout(
    head, tied, allows_sparse_gradients, uses_cpu_kernels, monkeypatch
):
    monkeypatch.setattr(dispatch, "should_use_cpu_kernel", lambda _: uses_cpu_kernels)
    model, config = build_small_model(*HEAD_OVERRIDES[head], f"model.tied={tied}")
    model.embedding.allows_sparse_gradients = allows_sparse_gradients
    tokens = torch.randint(VOCAB_SIZE, (3, 7))
    compute_losses(model, tokens, config.train_context, bptt=6).sum().backward()
    roles = model.get_parameter_roles()
    for name, parameter in model.named_parameters():
        assert (roles[parameter] is ParameterRole.SPARSE_TABLE) == parameter.grad.is_sparse, name


def test_every_registry_entry_resolves_to_distinct_component_of_expected_type():
    base_types = {
        "MODEL_KINDS": LanguageModel,
        "POSITION_SCHEMES": PositionScheme,
        "OPTIMIZERS": OptimizerKind,
        "SCHEDULES": LearningRateSchedule,
        "TOKENIZERS": Tokenizer,
    }
    for name, registry in vars(registries).items():
        if isinstance(registry, registries.Registry):
            base_type, components = base_types.pop(name), set(registry.values())
            assert len(components) == len(registry) > 0
            for component in components:
                assert isinstance(component, base_type) or issubclass(component, base_type)
    assert not base_types
