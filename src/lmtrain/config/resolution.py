"""Merge defaults, a file, overrides and `auto` values into one validated config."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ValidationError

from lmtrain.config.parsing import (
    Setting,
    Settings,
    find_bundled_config,
    parse_config_file,
    parse_config_mapping,
    parse_overrides,
)
from lmtrain.config.schema import FIELDS, KEY_CONDITIONS, LIMIT_KEYS, Config
from lmtrain.config.validation import (
    KEY_DEPENDENCIES,
    get_pretrained_values,
    validate_key_combinations,
)
from lmtrain.errors import InputError

# These replace `auto`, so that the other keys can be validated before the corpus is loaded.
AUTO_PLACEHOLDERS: dict[str, Any] = {
    "model.cutoffs": [1],
    "model.dropout": 0.1,
    "model.edge_dropout": 0.1,
    "model.word_dropout": 0.1,
    "train.batch_size": 1 << 30,
    "train.max_step": 1,
    "train.eval_interval": 1,
}
# The schema accepts `auto` for these, so they need no placeholder.
_SCHEMA_AUTO_KEYS = ("data.min_freq", "train.compile")
# A value of these suits one optimizer only: SGD's learning rate is 1,000 times Adam's or more.
_OPTIMIZER_SPECIFIC_KEYS = (
    "optimizer.lr",
    "optimizer.momentum",
    "scheduler.eta_min",
    "scheduler.lr_min",
)
_LEGACY_DEFAULTS = {
    "train.precision": "fp32",
    "train.compile": False,
    "model.copy_exclude": 0,
    "model.context_dropout": 0.0,
    "model.softmax_loss_weight": 0.0,
}
_AUTO_CUTOFFS = (500, 2000, 10_000, 50_000)
_AUTO_VALIDATION_COUNT = 15
_SINGLE_EPOCH_TOKEN_COUNT = 100_000_000


@dataclass(frozen=True)
class ConfigRequest:
    """The settings of a config file and its overrides, and the config that they resolve to.

    The settings are kept because derived defaults and `auto` values must follow later information:
    a pretrained model, the corpus, or an existing run. Each of those yields one new request.
    """

    file_settings: Settings
    override_settings: Settings
    config: Config
    """Holds a placeholder for each `auto` value that is not filled yet."""

    @classmethod
    def load(cls, source: str | Path | Mapping[str, object], overrides: Iterable[str] = ()) -> Self:
        """Load a dictionary, the file `source` or, if there is none, that bundled config."""
        if isinstance(source, Mapping):
            file_settings = parse_config_mapping(source)
        else:
            path = Path(source).expanduser()
            if not path.exists() or path.is_dir():
                path = find_bundled_config(str(source))
            file_settings = parse_config_file(path, str(source))
        return cls._from_settings(file_settings, parse_overrides(overrides))

    @classmethod
    def _from_settings(cls, file_settings: Settings, override_settings: Settings) -> Self:
        settings = file_settings | override_settings
        if "model.cutoffs" in _list_auto_keys(settings) and "model.tie_projs" in settings:
            raise InputError(
                "model.tie_projs requires one entry per cluster, but model.cutoffs is auto. "
                "Set model.cutoffs as a list"
            )
        config = _resolve_settings(
            _fill_auto_settings(file_settings, AUTO_PLACEHOLDERS),
            _fill_auto_settings(override_settings, AUTO_PLACEHOLDERS),
        )
        return cls(file_settings, override_settings, config)

    def describe_reset_values(self) -> list[str]:
        """Return a log message for each of the file's values that `optimizer.kind` has reset."""
        return [
            f"Using the default {key}={self.config[key]} for {self.config.optimizer.kind}: the "
            f"config's {self.file_settings[key].value} is for another optimizer."
            for key in _list_keys_of_replaced_optimizer(self.file_settings, self.override_settings)
            if self.config.is_key_applicable(key)
        ]

    def replace_paths(self, paths: Mapping[str, str]) -> Self:
        """Set the keys in `paths`. No key depends on a path, so nothing is resolved again."""
        settings = self.override_settings | _build_settings(paths)
        return replace(self, override_settings=settings, config=self.config.replace_values(paths))

    def apply_pretrained_config(self, pretrained_config: Config) -> Self:
        """Replace the file's architecture and tokenizer by those of `pretrained_config`."""
        values = get_pretrained_values(pretrained_config)
        for key, setting in self.override_settings.items():
            if key in values and not _is_auto(setting) and self.config[key] != values[key]:
                raise InputError(
                    f"{key} must be {values[key]}, as in the model of train.init_from, "
                    f"got {self.config[key]}. Remove the override"
                )
        return self._derive_request(auto_values={}, overrides=values)

    def apply_run_config(self, run_config: Config) -> Self:
        """Replace each `auto` by the value that the existing run has in `run_config`."""
        values = run_config.to_flat_dict()
        overrides = {key: values[key] for key in _SCHEMA_AUTO_KEYS if self.config[key] == "auto"}
        return self._derive_request(values, overrides)

    def compute_auto_values(self, token_count: int, vocab_size: int) -> dict[str, Any]:
        """Compute the value of each `auto` for a training split of `token_count` tokens."""
        auto_keys = _list_auto_keys(self.file_settings | self.override_settings)
        # An override of another limit unsets train.max_step.
        keys = [key for key in auto_keys if self.config[key] is not None]
        return _compute_auto_values(self.config, keys, token_count, vocab_size)

    def fill_auto_values(self, values: Mapping[str, Any]) -> Self:
        return self._derive_request(values, overrides={}) if values else self

    def _derive_request(self, auto_values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        return self._from_settings(
            _fill_auto_settings(self.file_settings, auto_values),
            _fill_auto_settings(self.override_settings, auto_values) | _build_settings(overrides),
        )


def load_config(name: str | Path, overrides: Iterable[str] = ()) -> Config:
    return ConfigRequest.load(name, overrides).config


def load_run_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """Load a run's config.yaml. A file without a legacy key is from before that key existed."""
    saved_settings = _build_settings(_LEGACY_DEFAULTS) | parse_config_file(path, str(path))
    return _resolve_settings(saved_settings, parse_overrides(overrides), saved_pattern="model.*")


def restore_config(values: Mapping[str, Any], overrides: Iterable[str] = ()) -> Config:
    """Build a config from `values`, the result of `Config.to_flat_dict`, and `overrides`."""
    return _resolve_settings(_build_settings(values), parse_overrides(overrides), saved_pattern="*")


def format_config_yaml(config: Config) -> str:
    values = config.to_flat_dict()
    if not config.model.projected:
        # Its default depends on other keys, so editing those would make it an ineffective value.
        del values["model.tie_projs"]
    return yaml.safe_dump(_nest_by_section(values), sort_keys=False, allow_unicode=True)


def validate_overrides(overrides: Iterable[str]) -> None:
    """Reject the keys and values in `overrides` that are invalid in any config."""
    settings = _fill_auto_settings(parse_overrides(overrides), AUTO_PLACEHOLDERS)
    try:
        _validate_schema(settings)
    except ValidationError as error:
        if _get_error_key(error) in settings:
            raise InputError(_format_validation_error(error, settings)) from None


def _build_settings(values: Mapping[str, Any]) -> Settings:
    return {key: Setting(value, "saved config") for key, value in values.items()}


def _resolve_settings(base: Settings, overrides: Settings, saved_pattern: str = "") -> Config:
    """Merge `overrides` into `base`, and validate the result.

    A value that has no effect is an error. But one in `base` is reset to its default instead if an
    override disabled it, or if its key matches `saved_pattern`: a saved run must stay loadable.
    """
    if any(overrides[key].value is not None for key in LIMIT_KEYS if key in overrides):
        base = {key: setting for key, setting in base.items() if key not in LIMIT_KEYS}
    dropped_keys = [key for key in base if _is_disabled(key, overrides)]
    dropped_keys += _list_keys_of_replaced_optimizer(base, overrides)
    settings = {key: base[key] for key in base if key not in dropped_keys} | overrides
    config = _build_config(settings)
    for key, dependency in KEY_DEPENDENCIES.items():
        if key not in settings or dependency.is_satisfied(config):
            continue
        origin = settings.pop(key).origin
        requested_value, config = config[key], _build_config(settings)
        can_reset = key not in overrides and (
            fnmatch(key, saved_pattern) or not overrides.keys().isdisjoint(dependency.keys)
        )
        if requested_value != config[key] and not can_reset:
            condition = dependency.description.replace("`", "")
            raise InputError(f"{origin}: {key} applies only {condition}, got {requested_value}")
    validate_key_combinations(config)
    return config


def _is_disabled(key: str, overrides: Settings) -> bool:
    """Return whether one of `overrides` selects a kind to which `key` does not apply."""
    condition = KEY_CONDITIONS.get(key)
    if condition is None or condition.key not in overrides:
        return False
    return str(overrides[condition.key].value).lower() not in condition.values


def _list_keys_of_replaced_optimizer(base: Settings, overrides: Settings) -> list[str]:
    """List the keys of `base` that are set for an optimizer that `overrides` replaces."""
    key = "optimizer.kind"
    base_kind = base[key].value if key in base else FIELDS[key].default
    kinds = {str(base_kind).lower(), str(overrides[key].value).lower()} if key in overrides else ()
    if len(kinds) < 2 or kinds == {"adam", "adamw"}:
        return []
    return [key for key in _OPTIMIZER_SPECIFIC_KEYS if key in base and key not in overrides]


def _build_config(settings: Settings) -> Config:
    try:
        config = _validate_schema(settings)
    except ValidationError as error:
        raise InputError(_format_validation_error(error, settings)) from None
    for key, setting in settings.items():
        if not config.is_key_applicable(key):
            condition = KEY_CONDITIONS[key]
            raise InputError(
                f"{setting.origin}: {key} applies only when {condition.key} is "
                f"{' or '.join(condition.values)}, got {config[condition.key]}"
            )
    return config


def _validate_schema(settings: Settings) -> Config:
    values = {key: setting.value for key, setting in settings.items()}
    return Config.model_validate(_nest_by_section(values))


def _nest_by_section(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _get_error_key(error: ValidationError) -> str:
    return ".".join(map(str, error.errors()[0]["loc"][:2]))


def _format_validation_error(error: ValidationError, settings: Settings) -> str:
    details = error.errors()[0]
    constraint = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if details["type"] == "list_type":
        constraint = "must be a list in square brackets"
    key = _get_error_key(error)
    if key not in settings:  # a validator of several keys names them in its own message
        return constraint
    value, origin = settings[key]
    return f"{origin}: {key} is {'empty' if value is None else repr(value)}: {constraint}"


def _is_auto(setting: Setting) -> bool:
    return str(setting.value).lower() == "auto"


def _list_auto_keys(settings: Settings) -> list[str]:
    return [key for key in AUTO_PLACEHOLDERS if key in settings and _is_auto(settings[key])]


def _fill_auto_settings(settings: Settings, values: Mapping[str, Any]) -> Settings:
    return settings | {
        key: settings[key]._replace(value=values[key])
        for key in _list_auto_keys(settings)
        if values.get(key) is not None
    }


def _compute_auto_values(
    config: Config, keys: Collection[str], token_count: int, vocab_size: int
) -> dict[str, Any]:
    """Compute the values of `keys`, for which `config` holds placeholders."""
    train = config.train
    batch_size = train.batch_size
    if "train.batch_size" in keys:
        batch_size = 2 ** min(max(round(math.log2(token_count) / 4), 2), 6)
        batch_size = max(batch_size, (train.gpu0_bsz or 0) + train.devices * train.batch_chunk)
    steps_per_epoch = max(1, math.ceil(token_count // batch_size / train.bptt))
    epoch_count = min(max(math.pow(_SINGLE_EPOCH_TOKEN_COUNT / token_count, 0.4), 1.0), 25.0)
    max_step = math.ceil(epoch_count * steps_per_epoch) + config.scheduler.warmup_step
    explicit_max_step = None if "train.max_step" in keys else train.max_step
    step_limits = (explicit_max_step, train.epochs and train.epochs * steps_per_epoch)
    step_count = min(filter(None, step_limits), default=max_step)
    dropout = round(min(max(0.15 * math.log10(3e6 / token_count), 0.0), 0.35), 2)
    values = {
        "model.cutoffs": _compute_cutoffs(config, vocab_size),
        "model.dropout": dropout,
        "model.edge_dropout": round(min(1.9 * dropout, 0.6), 2),
        "model.word_dropout": round(0.6 * dropout, 2),
        "train.batch_size": batch_size,
        "train.max_step": max_step,
        "train.eval_interval": math.ceil(step_count / _AUTO_VALIDATION_COUNT),
    }
    return {key: values[key] for key in keys}


def _compute_cutoffs(config: Config, vocab_size: int) -> list[int]:
    """Keep each cluster of nonzero width that saves time, being as large as all before it."""
    model = config.model
    return [
        cutoff
        for cluster_index, cutoff in enumerate(_AUTO_CUTOFFS, start=1)
        if 2 * cutoff <= vocab_size and model.div_val**cluster_index <= model.d_embed
    ]
