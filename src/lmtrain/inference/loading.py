"""Build a checkpoint's model, config and cache, and evaluate it on a split or a file."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from lmtrain.config.parsing import parse_overrides
from lmtrain.config.resolution import restore_config
from lmtrain.config.schema import Config
from lmtrain.config.validation import CORPUS_KEYS, validate_override_keys
from lmtrain.data.corpus import (
    Corpus,
    Split,
    load_corpus,
    load_distributed_corpus,
    load_text_corpus,
    validate_unknown_rate,
)
from lmtrain.data.datasets import HELD_OUT_SPLITS, TEXT_SPLIT
from lmtrain.data.sources import validate_source_encoding
from lmtrain.data.statistics import (
    check_training_overlap,
    compute_repeat_rates,
    describe_preprocessing,
    find_repeat_rate,
    get_rate_key,
)
from lmtrain.data.user_text import UserTextTokenizer
from lmtrain.distributed.context import DistributedContext, launch_workers
from lmtrain.errors import InputError, translate_oom_errors
from lmtrain.inference.cache_tuning import build_neural_cache, tune_neural_cache
from lmtrain.inference.evaluation import Evaluation, evaluate_split
from lmtrain.inference.generation import validate_model_output
from lmtrain.models.language_model import LanguageModel, build_model
from lmtrain.models.pointers import NeuralCache
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.utils.console import log_message

# The devices that a checkpoint was trained on may not exist on this machine.
_DEVICE_DEFAULTS = {"train.device": "auto", "train.devices": 1}
_TEXT_DEFAULTS = {"data.encoding": "utf-8", "eval.max_steps": None}
# An unknown rate above this multiple of the validation split's, plus the margin, gets a warning.
_UNKNOWN_RATE_FACTOR, _UNKNOWN_RATE_MARGIN = 1.5, 0.01


def evaluate_checkpoint(
    path: Path, split_name: str | None, text_path: Path | None, overrides: Sequence[str]
) -> Evaluation:
    """Evaluate the checkpoint at `path` on a split or a file, with `train.devices` workers."""
    settings = parse_overrides(overrides)
    validate_override_keys(settings, "eval --text" if text_path else "eval")
    device_values = {key: settings[key].value for key in settings if key in _DEVICE_DEFAULTS}
    job = functools.partial(_evaluate_on_rank, path, split_name, text_path, overrides)
    return launch_workers(job, restore_config(device_values).train.devices)


def _evaluate_on_rank(
    path: Path,
    split_name: str | None,
    text_path: Path | None,
    overrides: Sequence[str],
    distributed: DistributedContext,
) -> Evaluation:
    with translate_loading_oom_errors():
        checkpoint = distributed.run_on_rank_zero(
            lambda: Checkpoint.load(path).drop_training_state()
        )
        config = (build_text_config if text_path else build_split_config)(checkpoint, overrides)
        device = distributed.initialize_device(config.train.device)
        corpus = load_eval_corpus(checkpoint, config, split_name, text_path, distributed)
        model = build_model_from_checkpoint(checkpoint).to(device)
        cache = load_neural_cache(model, checkpoint, config, distributed, is_text=bool(text_path))
        return evaluate_corpus(model, checkpoint, corpus, config, distributed, cache)


def evaluate_corpus(
    model: LanguageModel,
    checkpoint: Checkpoint,
    corpus: Corpus,
    config: Config,
    distributed: DistributedContext,
    cache: NeuralCache | None,
) -> Evaluation:
    """Evaluate the result of `load_eval_corpus`."""
    (split,) = corpus.splits.values()
    result = evaluate_split(model, split, config, distributed, cache=cache)
    validate_model_output(result.loss)
    rate, valid_rate = result.unknown_rate, checkpoint.valid_unknown_rate
    if valid_rate is not None and rate > _UNKNOWN_RATE_FACTOR * valid_rate + _UNKNOWN_RATE_MARGIN:
        log_message(
            f"Warning: {rate:.1%} of the tokens are unknown, against {valid_rate:.1%} in the "
            "validation split. <unk> is easy to predict, so compare the penalized perplexity."
        )
    repeat_rate = distributed.run_on_rank_zero(lambda: _get_repeat_rate(checkpoint, corpus, split))
    return replace(result, repeat_rate=repeat_rate)


def _get_repeat_rate(checkpoint: Checkpoint, corpus: Corpus, split: Split) -> float | None:
    """Measure it again for the run's own `split`, if the run's record of it is not available."""
    sketches = checkpoint.sketches
    is_recorded = sketches and get_rate_key(split) in sketches["repeat_rates"]
    if checkpoint.matches_split_fingerprint(split) and not is_recorded:
        with suppress(InputError):  # data.source may hold only `split`
            run_corpus = load_corpus(corpus.config, vocabulary=checkpoint.vocabulary)
            if run_corpus.fingerprints == checkpoint.fingerprints:
                return compute_repeat_rates(run_corpus)[split.name]
    return find_repeat_rate(corpus, split, sketches)


def load_neural_cache(
    model: LanguageModel,
    checkpoint: Checkpoint,
    config: Config,
    distributed: DistributedContext,
    is_text: bool,
) -> NeuralCache | None:
    """Return the cache of `config`. Tune the settings that neither it nor `checkpoint` has."""

    def tune_settings() -> dict[str, float]:
        # As at the end of the run. With `is_text`, the encoding and lines are not the corpus's.
        corpus_keys = ("data.source",) if is_text else CORPUS_KEYS
        values = {key: config[key] for key in (*corpus_keys, "eval.cache_size", "eval.batch_size")}
        run_config = checkpoint.config.replace_values(values)
        try:
            corpus = load_eval_corpus(checkpoint, run_config, "valid", None, distributed)
        except (InputError, OSError) as error:
            raise InputError(
                f"{checkpoint.path} has no tuned cache settings. Set them, as in "
                "eval.cache_sharpness=13 eval.cache_weight=0.1, since its validation split "
                f"cannot be read to tune them: {error}"
            ) from None
        settings = tune_neural_cache(model, corpus.splits["valid"], run_config, distributed)
        overrides = " ".join(f"eval.cache_{name}={value:g}" for name, value in settings.items())
        log_message(f"Tuned the neural cache on the validation split: {overrides}")
        return settings

    return build_neural_cache(config, lambda: checkpoint.cache or tune_settings())


def build_model_from_checkpoint(checkpoint: Checkpoint) -> LanguageModel:
    """Build the model and move the weights out of `checkpoint`, which can be done only once."""
    config = checkpoint.config
    with torch.random.fork_rng(devices=[]):
        model = build_model(config.model, len(checkpoint.vocabulary), config.train.bptt)
    checkpoint.move_weights_into(model)
    return model


def translate_loading_oom_errors() -> AbstractContextManager[None]:
    error_hint = "Try train.device=cpu, or a machine with more memory"
    return translate_oom_errors("in loading the model", error_hint)


def build_split_config(checkpoint: Checkpoint, overrides: Sequence[str]) -> Config:
    """Build the config for the run's own splits, which are evaluated as in training."""
    return restore_config(checkpoint.config.to_flat_dict() | _DEVICE_DEFAULTS, overrides)


def build_text_config(checkpoint: Checkpoint, overrides: Sequence[str]) -> Config:
    """Build the config for other text: every token has context, even without memory."""
    values = checkpoint.config.to_flat_dict() | _DEVICE_DEFAULTS | _TEXT_DEFAULTS
    config = restore_config(values, overrides)
    context = config.eval_context
    if context.mem_len or context.ext_len or config.eval.stride:
        return config
    return restore_config(values | {"eval.stride": max(1, context.bptt // 2)}, overrides)


def load_eval_corpus(
    checkpoint: Checkpoint,
    config: Config,
    split_name: str | None,
    text_path: Path | None,
    distributed: DistributedContext,
) -> Corpus:
    """Load `split_name` or `text_path`, and validate it unless the run had the same text."""
    if text_path and split_name:
        raise InputError(
            f"split and text are mutually exclusive, got split={split_name} and text={text_path}"
        )
    name = TEXT_SPLIT if text_path else split_name or "test"
    if text_path:
        tokenizer = UserTextTokenizer(config.data, checkpoint.vocabulary)
        path = text_path.expanduser()
        corpus = distributed.run_on_rank_zero(lambda: load_text_corpus(path, tokenizer))
    elif name in HELD_OUT_SPLITS:
        corpus = load_distributed_corpus(config, distributed, [name], checkpoint.vocabulary)
        if checkpoint.matches_split_fingerprint(corpus.splits[name]):
            return corpus
        validate_source_encoding(corpus.source, corpus.config)
    else:
        raise InputError(f"split must be valid or test, got {name}. Pass a file as text instead")
    validate_unknown_rate(corpus, checkpoint.path)
    warnings = check_training_overlap(
        corpus,
        len(checkpoint.vocabulary),
        checkpoint.fingerprints,
        checkpoint.sketches,
        checkpoint.path,
    )
    for line in warnings + describe_preprocessing(corpus):
        log_message(line)
    if not text_path:
        checkpoint.warn_if_split_changed(corpus.splits[name], config.data.source)
    return corpus
