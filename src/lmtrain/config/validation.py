"""Check keys against each other, and against the keys that each command can override."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from importlib.util import find_spec
from typing import Any, NamedTuple

from lmtrain.config.schema import FIELDS, LIMIT_KEYS, Config, compute_rank_columns
from lmtrain.errors import InputError

EVAL_KEYS = tuple(key for key in FIELDS if key.startswith("eval."))
CORPUS_KEYS = ("data.source", "data.encoding", "data.lines")
# These locate the corpus, the devices and the outputs, and do not define the run.
ENVIRONMENT_KEYS = (
    "train.tensorboard",
    "train.prompt",
    "train.device",
    "train.devices",
    "train.gpu0_bsz",
    "train.batch_chunk",
    *CORPUS_KEYS,
)
_REGULARIZATION_KEYS = (
    "model.dropout",
    "model.dropatt",
    "model.edge_dropout",
    "model.word_dropout",
    "model.segment_dropout",
    "model.context_dropout",
    "model.softmax_loss_weight",
)
_INFERENCE_KEYS = (
    *(f"eval.{name}" for name in ("bptt", "mem_len", "ext_len", "same_length", "clamp_len")),
    *(f"eval.{name}" for name in ("stride", "cache_size", "cache_sharpness", "cache_weight")),
    "train.device",
)
# For each command that starts from a saved config, the fnmatch patterns of the keys it can change.
# A suffix after a colon distinguishes a command's modes, and is omitted from error messages.
_OVERRIDABLE_KEYS = {
    "resume": (
        *LIMIT_KEYS,
        "train.early_stop",
        "optimizer.lr",
        "optimizer.weight_decay",
        "scheduler.*",
        *_REGULARIZATION_KEYS,
        "train.clip",
        "train.precision",
        "train.compile",
        "train.cuda_graph",
        "train.loss_scale",
        "train.log_interval",
        "train.eval_interval",
        "train.checkpoint_minutes",
        "eval.*",
        *ENVIRONMENT_KEYS,
    ),
    "load": ("eval.*", *CORPUS_KEYS, "train.device"),
    "eval": ("eval.*", *CORPUS_KEYS, "train.device", "train.devices"),
    "eval --text": ("eval.*", "data.encoding", "data.lines", "train.device", "train.devices"),
    "predict": _INFERENCE_KEYS,
    "predict:piped": (*_INFERENCE_KEYS, "data.encoding"),
    "generate": _INFERENCE_KEYS,
    "score": (*_INFERENCE_KEYS, "data.encoding", "eval.batch_size"),
    "score:running-context": (*_INFERENCE_KEYS, "data.encoding"),
}
# The data and model keys that affect neither the tokens nor the pretrained weights' shapes.
_FINE_TUNING_KEYS = (
    *CORPUS_KEYS,
    "data.min_freq",
    "data.max_vocab",
    *_REGULARIZATION_KEYS,
    "model.mem_len",
    "model.ext_len",
    "model.same_length",
    "model.clamp_len",
    "model.sample_softmax",
    "model.copy_exclude",
)


class KeyDependency(NamedTuple):
    """A condition without which a key has no effect, and so must keep its default."""

    description: str
    """Completes "applies only", in error messages and in the config reference."""
    keys: tuple[str, ...]
    """The keys that the condition depends on."""
    is_satisfied: Callable[[Config], bool]


_REQUIRES_PROJECTIONS = KeyDependency(
    "with projections: when `model.div_val` is above 1, or `model.d_embed` is not `model.d_model`",
    ("model.div_val", "model.d_embed", "model.d_model", "model.cutoffs", "model.tied"),
    lambda config: config.model.projected,
)
_REQUIRES_CLAMPABLE_POSITIONS = KeyDependency(
    "when `model.attention` is not learned_absolute or rotary",
    ("model.attention",),
    lambda config: config.model.attention not in ("learned_absolute", "rotary"),
)
_REQUIRES_NEURAL_CACHE = KeyDependency(
    "when `eval.cache_size` is above 0",
    ("eval.cache_size",),
    lambda config: config.eval.cache_size > 0,
)
_REQUIRES_COPY_HEAD = KeyDependency(
    "when `model.copy_len` is above 0",
    ("model.copy_len",),
    lambda config: config.model.copy_len > 0,
)
KEY_DEPENDENCIES = {
    "data.lines": KeyDependency("with `data.eos`", ("data.eos",), lambda config: config.data.eos),
    "model.div_val": KeyDependency(
        "with `model.cutoffs`, or to add a projection where there is none",
        ("model.cutoffs", "model.d_embed", "model.d_model"),
        lambda config: bool(config.model.cutoffs) or config.model.d_embed == config.model.d_model,
    ),
    "model.tie_projs": _REQUIRES_PROJECTIONS,
    "model.proj_init_std": _REQUIRES_PROJECTIONS,
    "model.init_std": KeyDependency(
        "when `model.init` is normal or `model.kind` is transformer_xl",
        ("model.init", "model.kind"),
        lambda config: config.model.init == "normal" or config.model.kind == "transformer_xl",
    ),
    "train.varlen": KeyDependency(
        "when `train.bptt` is above 1", ("train.bptt",), lambda config: config.train.bptt > 1
    ),
    "train.gpu0_bsz": KeyDependency(
        "when `train.devices` is above 1",
        ("train.devices",),
        lambda config: config.train.devices > 1,
    ),
    "train.loss_scale": KeyDependency(
        "when `train.precision` is fp16",
        ("train.precision",),
        lambda config: config.train.precision == "fp16",
    ),
    "eval.stride": KeyDependency(
        "without memory: when `model.kind` is transformer, or with `eval.mem_len=0`",
        ("model.kind", "model.mem_len", "eval.mem_len"),
        lambda config: not config.eval_context.mem_len,
    ),
    "model.segment_dropout": KeyDependency(
        "when `model.dropout` or `model.edge_dropout` is above 0",
        ("model.dropout", "model.edge_dropout"),
        lambda config: bool(config.model.dropout or config.model.edge_dropout),
    ),
    "model.copy_exclude": _REQUIRES_COPY_HEAD,
    "model.context_dropout": _REQUIRES_COPY_HEAD,
    "model.softmax_loss_weight": _REQUIRES_COPY_HEAD,
    "model.clamp_len": _REQUIRES_CLAMPABLE_POSITIONS,
    "eval.clamp_len": _REQUIRES_CLAMPABLE_POSITIONS,
    "eval.cache_sharpness": _REQUIRES_NEURAL_CACHE,
    "eval.cache_weight": _REQUIRES_NEURAL_CACHE,
}


def validate_key_combinations(config: Config) -> None:
    """Check the constraints between sections, which apply to every command."""
    train_context, eval_context = config.train_context, config.eval_context
    for section, context in (("model", train_context), ("eval", eval_context)):
        if context.same_length and not context.mem_len:
            raise InputError(f"{section}.same_length requires {section}.mem_len above 0, got 0")
    position_count = train_context.max_key_count
    if config.model.attention == "learned_absolute" and eval_context.max_key_count > position_count:
        raise InputError(
            f"eval.bptt + eval.ext_len + eval.mem_len must be at most {position_count} "
            "(train.bptt + model.ext_len + model.mem_len) when model.attention=learned_absolute, "
            f"got {eval_context.max_key_count}"
        )
    if config.eval.stride and config.eval.stride > eval_context.bptt:
        raise InputError(
            f"eval.stride must be at most eval.bptt ({eval_context.bptt}), so that no token is "
            f"skipped, got {config.eval.stride}"
        )
    for key in ("scheduler.eta_min", "scheduler.lr_min"):
        if config.is_key_applicable(key) and config[key] > config.optimizer.lr:
            raise InputError(
                f"{key} must be at most optimizer.lr ({config.optimizer.lr}), got {config[key]}"
            )
    train = config.train
    if train.device == "mps" and train.devices > 1:
        raise InputError(f"train.devices must be 1 when train.device=mps, got {train.devices}")


def validate_training_config(config: Config) -> Config:
    """Check the constraints that only training has, and return `config`."""
    train = config.train
    if not any(config[key] for key in LIMIT_KEYS):
        raise InputError(f"no training limit is set. Set one of {', '.join(LIMIT_KEYS)}")
    if train.tensorboard and not find_spec("tensorboard"):
        raise InputError("train.tensorboard requires TensorBoard. Run: pip install tensorboard")
    min_batch_size = (1 if train.gpu0_bsz is None else train.gpu0_bsz) + train.devices - 1
    if train.batch_size < min_batch_size:
        condition = "" if train.gpu0_bsz is None else f" and train.gpu0_bsz={train.gpu0_bsz}"
        raise InputError(
            f"train.batch_size must be at least {min_batch_size} when "
            f"train.devices={train.devices}{condition}, got {train.batch_size}"
        )
    rank_columns = compute_rank_columns(train.batch_size, train.devices, train.gpu0_bsz)
    max_column_count = max(map(len, rank_columns))
    if train.batch_chunk > max_column_count:
        raise InputError(
            f"train.batch_chunk must be at most {max_column_count}, the columns of "
            f"train.batch_size on one device, got {train.batch_chunk}"
        )
    return config


def validate_override_keys(keys: Iterable[str], command: str) -> None:
    patterns, name = _OVERRIDABLE_KEYS[command], command.partition(":")[0]
    for key in keys:
        if not _is_overridable(key, command):
            raise InputError(f"{name} cannot change {key}. It can change {', '.join(patterns)}")


def is_same_run(config: Config, other_config: Config) -> bool:
    """Return whether the configs differ only in paths and in keys that `resume` can change."""
    changed_keys = diff_configs(config, other_config).keys() - {"train.init_from"}
    return all(_is_overridable(key, "resume") for key in changed_keys)


def _is_overridable(key: str, command: str) -> bool:
    return any(fnmatch(key, pattern) for pattern in _OVERRIDABLE_KEYS[command])


def get_pretrained_values(config: Config) -> dict[str, Any]:
    """Return the values that define a model's architecture and tokens, which fine-tuning keeps."""
    return {
        key: value
        for key, value in config.to_flat_dict().items()
        if key.startswith(("data.", "model.")) and key not in _FINE_TUNING_KEYS
    }


def diff_configs(old_config: Config, new_config: Config) -> dict[str, str]:
    """Map each key whose value differs to the text "old -> new"."""
    return {
        key: f"{_format_value(old_config[key])} -> {_format_value(value)}"
        for key, value in new_config.to_flat_dict().items()
        if value != old_config[key]
    }


def _format_value(value: object) -> str:
    return "unset" if value is None else str(value)
