from itertools import product
from pathlib import Path

import pytest

from lmtrain.config.parsing import list_bundled_configs
from lmtrain.config.registries import OPTIMIZERS
from lmtrain.config.resolution import (
    AUTO_PLACEHOLDERS,
    ConfigRequest,
    format_config_yaml,
    load_config,
    restore_config,
    validate_overrides,
)
from lmtrain.config.schema import FIELDS, ContextConfig
from lmtrain.config.validation import validate_training_config
from lmtrain.errors import InputError


def load_yaml(text, *overrides):
    Path("config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config("config.yaml", overrides)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("optimizer.lr", "1e-4", 1e-4),
        ("optimizer.lr", "5", 5.0),
        ("train.max_step", "2e5", 200_000),
        ("train.max_step", "200_000", 200_000),
        ("train.max_step", "010", 10),
        ("train.max_step", "null", None),
        ("model.cutoffs", "[2000,10000]", [2000, 10000]),
        ("model.cutoffs", "[]", []),
        ("model.tied", "False", False),
        ("optimizer.kind", "SGD", "sgd"),
        ("data.source", "2024", "2024"),
        ("data.source", "no", "no"),
        ("data.source", "a=b ü", "a=b ü"),
        ("seed", "7", 7),
        ("model.attention", "Learned_Relative", "learned_relative"),
        ("train.precision", "BF16", "bf16"),
        ("train.loss_scale", "Dynamic", "dynamic"),
    ],
)
def test_value_parses_identically_in_file_and_override(key, text, expected):
    nested_key = key.replace(".", ":\n  ")
    for config in (load_yaml(f"{nested_key}: {text}"), load_yaml("", f"{key}={text}")):
        assert config[key] == expected
        assert type(config[key]) is type(expected)
        assert load_yaml(format_config_yaml(config)) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  n_layers: 2", "line 2: unknown key model.n_layers.*is model.n_layer$"),
        ("optimiser:\n  lr: 1", "unknown key optimiser.*is optimizer$"),
        ("train:\n  lr: 1", "train.lr has a wrong or missing section.*optimizer.lr"),
        ("batch_size: 1", "wrong or missing section.*train.batch_size or eval.batch_size"),
        ("model:\n  n_head: 2\n  n_head: 4", "line 3: duplicate key model.n_head"),
        ("model: {n_head: 2}\nmodel: {n_layer: 1}", "line 2: duplicate key model"),
        ("model: {n_head: 2}\nmodel.n_head: 2", "duplicate key model.n_head"),
        ("model: 3", "line 1: expected `key: value`"),
        ("model:\n\tn_head: 2", "line 2: .*tab here. Use spaces"),
        ("model:\n  n_head:\t2", "line 2: .*tab here. Use spaces"),
        ("```yaml\nseed: 1\n```", "line 1: a code fence"),
        ("seed: 1\n```\n", "line 2: a code fence"),
        ("~~~\nseed: 1\n~~~", "line 1: a code fence"),
        ("seed: 1\n  n_head: 2", "line 2: not valid YAML"),
        ("# comment\n" * 7000, "limit is 65,536 characters"),
        ("seed: &a 1\nmodel: {cutoffs: [" + "*a, " * 101 + "]}", "limit is 100 aliases"),
        ("model: &a {n_head: *a}", "must be a value"),
        ("model:\n  n_head: {a: 1}", "must be a value"),
        ("model:\n  n_head:", "model.n_head is empty"),
        ("model:\n  n_head: true", "model.n_head.*integer"),
        ("model:\n  d_model: wide", "model.d_model.*integer"),
        ("model:\n  dropout: 1", "model.dropout.*less than 1"),
        ("optimizer:\n  lr: nan", "optimizer.lr.*finite"),
        ("optimizer:\n  kind: lion", "optimizer.kind.*'adam', 'sgd', .* or 'muon'"),
        ("model:\n  cutoffs: [9, 3]", "model.cutoffs must be strictly increasing"),
        ("model:\n  cutoffs: 9, 30", "model.cutoffs.*square brackets"),
        ("model: {cutoffs: [3], tie_projs: [true]}", "model.tie_projs must have 2"),
        ("model: {cutoffs: [3], div_val: 999}", "model.div_val"),
        ("model: {kind: transformer, n_head: 3}", "multiple of model.n_head"),
        ("model: {kind: transformer, mem_len: 3}", "model.mem_len applies only when"),
        ("eval: {same_length: true, mem_len: 0}", "eval.same_length requires eval.mem_len"),
        ("scheduler: {eta_min: 1}", "at most optimizer.lr"),
        ("data: {encoding: hex}", "data.encoding.*must be a text encoding"),
        ("[" * 5000, "limited to 8 levels"),
        (b"# caf\xe9", "config.yaml is not utf-8 text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_load_rejects_invalid_file(text, message):
    with pytest.raises(InputError, match=message):
        load_yaml(text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lr=1"], "optimizer.lr"),
        (["train.tgt_len=9"], "equivalent key is train.bptt"),
        (["optimizer.lr"], "expected key=value"),
        (["train.max_step="], "expected key=value"),
        (["model=transformer"], "is a section.*model.kind"),
        (["seed=1", "seed=2"], "duplicate key"),
        (["model.cutoffs=[1,"], "not valid YAML"),
        (["optimizer.momentum=0.9"], "only when optimizer.kind is sgd"),
        (["model.kind=transformer", "eval.mem_len=4"], "eval.mem_len applies only"),
    ],
)
def test_load_rejects_invalid_override(overrides, message):
    with pytest.raises(InputError, match=message):
        load_yaml("", *overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "model.attention=learned_absolute eval.mem_len=129",
            "mem_len must be at most 256.*got 257",
        ),
        ("model.attention=learned_absolute eval.ext_len=1", "eval.ext_len"),
        ("model.attention=learned_absolute model.clamp_len=4", "model.clamp_len applies only"),
        ("model.attention=learned_absolute eval.clamp_len=4", "eval.clamp_len applies only"),
        ("model.kind=transformer model.ext_len=4", "model.ext_len applies only"),
        ("model.kind=transformer model.init=uniform model.init_std=1", "model.init_std applies"),
        ("model.proj_init_std=0.5", "model.proj_init_std applies only with projections"),
        ("model.tie_projs=[true]", "model.tie_projs applies only with projections"),
        ("model.d_embed=64 model.div_val=2", "model.div_val applies only with model.cutoffs"),
        ("eval.stride=4", "eval.stride applies only without memory"),
        ("eval.mem_len=0 eval.stride=129", "eval.stride must be at most eval.bptt.*got 129"),
        ("train.bptt=1 train.varlen=true", "train.varlen applies only"),
        ("train.loss_scale=128", "train.loss_scale applies only when train.precision is fp16"),
        ("train.precision=fp16 train.loss_scale=0", "train.loss_scale.*dynamic, or a positive"),
        ("train.precision=fp16 train.loss_scale=nan", "train.loss_scale.*dynamic, or a positive"),
        ("train.gpu0_bsz=2", "train.gpu0_bsz applies only when train.devices"),
        ("train.devices=17", "train.batch_size must be at least 17"),
        ("train.devices=3 train.gpu0_bsz=15", "at least 17 when.*train.gpu0_bsz=15"),
        ("train.devices=2 train.batch_chunk=9", "train.batch_chunk must be at most 8,"),
        ("train.devices=2 train.device=mps", "train.devices must be 1"),
    ],
)
def test_load_rejects_invalid_key_combination(overrides, message):
    Path("empty.yaml").write_text("train.max_step: 1")
    Path("full.yaml").write_text(
        "\n".join(["train.max_step: 1", *overrides.split()]).replace("=", ": ")
    )
    for arguments in (("empty.yaml", overrides.split()), ("full.yaml", [])):
        with pytest.raises(InputError, match=message):
            validate_training_config(load_config(*arguments))


def test_override_resets_dependent_keys():
    text = "train: {devices: 2, gpu0_bsz: 0, precision: fp16, loss_scale: 8}"
    assert load_yaml(text).train.loss_scale == 8
    assert load_yaml(text, "train.devices=1", "train.precision=auto") == load_yaml("")
    assert load_config("wt2-classic", ["model.div_val=1"]).model.proj_init_std == 0.01


def test_saved_config_without_projections_can_be_untied():
    saved_yaml = format_config_yaml(load_config("ptb"))
    assert not load_yaml(saved_yaml.replace("tied: true", "tied: false")).model.tied
    saved_yaml += "model.tie_projs: [false, true, true]"
    assert not load_yaml(saved_yaml, "model.tied=false").model.tied


def test_limit_override_replaces_file_limits():
    text = "train: {epochs: 3, max_minutes: 2}"
    train = load_yaml(text, "train.max_step=5").train
    assert (train.max_step, train.epochs, train.max_minutes) == (5, None, None)
    train = load_yaml(text, "train.epochs=null").train
    assert (train.epochs, train.max_minutes) == (None, 2)


def test_kind_override_drops_inapplicable_keys():
    assert "model.mem_len" not in load_config("wt2", ["model.kind=transformer"]).to_flat_dict()
    assert (
        "scheduler.gamma"
        not in load_config("wt2-tutorial", ["scheduler.kind=cosine"]).to_flat_dict()
    )
    assert load_config("wt2", ["model.kind=Transformer_XL"]).model.mem_len == 64


def test_derived_defaults_follow_overrides():
    config = load_yaml(
        "", "model.d_model=96", "model.mem_len=5", "train.bptt=7", "eval.clamp_len=3"
    )
    assert (config.model.d_head, config.model.d_embed) == (24, 96)
    assert config.eval_context == ContextConfig(bptt=7, mem_len=5, same_length=False, clamp_len=3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_accepts_byte_order_mark_and_crlf(encoding):
    assert load_yaml("seed: 5\r\nmodel:\r\n  n_layer: 3\r\n".encode(encoding)).model.n_layer == 3


@pytest.mark.parametrize("name", list_bundled_configs())
def test_bundled_config_loads_by_name_and_round_trips(name):
    config = load_config(name, ["data.source=ptb"])
    assert load_config(name.removesuffix(".yaml"), ["data.source=ptb"]) == config
    assert restore_config(config.to_flat_dict()) == config


def test_load_accepts_no_break_space_indentation():
    assert load_yaml("model:\n\xa0\xa0n_head:\xa02").model.n_head == 2


def test_load_prefers_file_to_bundled_config():
    Path("wt2.yaml").write_text("seed: 3")
    assert load_config("wt2.yaml").seed == 3
    with pytest.raises(InputError, match=r"bundled configs are demo\.yaml"):
        load_config("elsewhere/wt2.yaml")


def test_every_key_has_description():
    assert [key for key, field in FIELDS.items() if not field.description] == []


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.max_steps", "train.max_step"),
        ("eval.max_step", "eval.max_steps"),
        ("eval.batchsize", "eval.batch_size"),
        ("eval.epoch", "train.epochs"),
        ("train.max_eval_steps", "eval.max_steps"),
        ("scheduler.lr", "optimizer.lr"),
    ],
)
def test_unknown_key_error_prefers_close_key_of_same_section(key, expected):
    with pytest.raises(InputError, match=rf"(is|mean) {expected}\??$"):
        load_yaml("", f"{key}=9")


@pytest.mark.parametrize(("old_kind", "new_kind"), list(product(OPTIMIZERS, repeat=2)))
def test_optimizer_override_keeps_learning_rates_only_on_same_scale(old_kind, new_kind):
    text = f"optimizer: {{kind: {old_kind}, lr: 7}}\nscheduler: {{eta_min: 3}}"
    override = f"optimizer.kind={new_kind.upper()}"
    config = load_yaml(text, override)
    messages = ConfigRequest.load("config.yaml", [override]).describe_reset_values()
    assert load_yaml(text, override, "optimizer.lr=5").optimizer.lr == 5
    if old_kind[:4] == new_kind[:4]:
        assert (config.optimizer.lr, config.scheduler.eta_min, messages) == (7, 3, [])
    else:
        assert config == load_yaml("", override)
        assert f"default optimizer.lr={config.optimizer.lr} for {new_kind}" in messages[0]
        assert "scheduler.eta_min=0.0" in messages[1]


def test_optimizer_override_resets_momentum_and_values_for_default_kind():
    saved_yaml = format_config_yaml(load_config("wt2-tutorial"))
    assert load_yaml(saved_yaml, "optimizer.kind=muon").optimizer.momentum == 0.9
    text = "optimizer.lr: 7\nscheduler: {kind: dev_perf, lr_min: 3}"
    expected = load_yaml("scheduler.kind: dev_perf", "optimizer.kind=sgd")
    assert load_yaml(text, "optimizer.kind=sgd") == expected


@pytest.mark.parametrize("key", AUTO_PLACEHOLDERS)
def test_validate_overrides_accepts_auto_and_still_checks_other_values(key):
    validate_overrides([f"{key}=Auto"])
    with pytest.raises(InputError, match=r"eval\.batch_size is 'auto'"):
        validate_overrides([f"{key}=auto", "eval.batch_size=auto"])
