"""Restore the run in a directory, apply changes to its config, and continue it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lmtrain.checkpoint.serialization import FORMAT_VERSION
from lmtrain.config.parsing import parse_overrides
from lmtrain.config.resolution import AUTO_PLACEHOLDERS, ConfigRequest, restore_config
from lmtrain.config.schema import Config
from lmtrain.config.validation import (
    CORPUS_KEYS,
    ENVIRONMENT_KEYS,
    EVAL_KEYS,
    diff_configs,
    validate_override_keys,
    validate_training_config,
)
from lmtrain.data.corpus import OMITTED_PATH, Corpus, load_corpus, load_distributed_corpus
from lmtrain.data.sources import validate_source_encoding
from lmtrain.distributed.context import DistributedContext, launch_workers
from lmtrain.distributed.processes import get_torchrun_rank_info
from lmtrain.errors import InputError, translate_oom_errors
from lmtrain.inference.evaluation import Evaluation, evaluate_split
from lmtrain.inference.loading import build_model_from_checkpoint
from lmtrain.optim.schedules import build_schedule
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.runs.directory import RunDirectory
from lmtrain.runs.metrics import MetricRecord
from lmtrain.training.setup import (
    load_initial_corpus,
    load_pretrained_checkpoint,
    make_paths_absolute,
)
from lmtrain.training.state import Progress, TrainingLimits, TrainingState
from lmtrain.training.trainer import Trainer, translate_disk_full_errors
from lmtrain.utils.console import log_message


class _RestoredRun(NamedTuple):
    state: TrainingState
    previous_config: Config
    records: list[MetricRecord]
    checkpoint_path: Path | None = None
    """None if the run was killed before its first checkpoint."""
    is_weights_only: bool = False
    is_recurrent_state_missing: bool = False
    is_checkpoint_outdated: bool = False


def resume_run(path: Path, overrides: Sequence[str], launch_time: float) -> Evaluation:
    """Continue the run in `path` from its latest checkpoint, and return the test result."""
    directory, rank_info = RunDirectory(path), get_torchrun_rank_info()
    if rank_info:
        job = partial(_resume_under_torchrun, directory, overrides, launch_time)
        return launch_workers(job, rank_info.world_size)
    config = _load_resume_config(directory, overrides)
    job = partial(continue_run, directory, config, launch_time)
    return launch_workers(job, config.train.devices)


def _resume_under_torchrun(
    directory: RunDirectory,
    overrides: Sequence[str],
    launch_time: float,
    distributed: DistributedContext,
) -> Evaluation:
    """Load the config on rank 0, since the other nodes need not have `directory`."""
    if len(set(distributed.all_gather_objects(frozenset(overrides)))) > 1:
        raise InputError("the nodes received different overrides. Run the same command on each")
    config = distributed.run_on_rank_zero(lambda: _load_resume_config(directory, overrides))
    return continue_run(directory, config, launch_time, distributed)


def _load_resume_config(directory: RunDirectory, overrides: Sequence[str]) -> Config:
    """Return the run's config with `overrides`, fitting each `auto` among them to the corpus."""
    settings = parse_overrides(overrides)
    auto_keys = [
        key
        for key, setting in settings.items()
        if key in AUTO_PLACEHOLDERS and str(setting.value).lower() == "auto"
    ]
    validate_override_keys(auto_keys, "resume")

    def load_with_values(values: dict[str, object]) -> Config:
        filled_overrides = [
            f"{key}={values[key]}" if key in auto_keys else override
            for key, override in zip(settings, overrides, strict=True)
        ]
        return _load_saved_config(directory, filled_overrides)

    config = load_with_values(AUTO_PLACEHOLDERS)
    if not auto_keys:
        return config
    corpus, request = load_corpus(config.data, ["train"]), ConfigRequest({}, settings, config)
    token_count, vocab_size = len(corpus.splits["train"]), len(corpus.vocabulary)
    return load_with_values(request.compute_auto_values(token_count, vocab_size))


def _load_saved_config(directory: RunDirectory, overrides: Sequence[str]) -> Config:
    """Prefer config.yaml to the checkpoint, so that an edit to that file acts as an override."""
    config = directory.load_saved_config(overrides)
    if config is None:
        checkpoint = _load_latest_checkpoint(directory)
        if checkpoint is None:
            raise InputError(
                f"{directory.path} is not a run directory: it has no config.yaml written by lmtrain"
            )
        config = restore_config(checkpoint.config.to_flat_dict(), overrides)
    return make_paths_absolute(validate_training_config(config))


@translate_oom_errors("for the model", "Try another train.device, or a machine with more memory")
def continue_run(
    directory: RunDirectory, config: Config, launch_time: float, distributed: DistributedContext
) -> Evaluation:
    """Continue the run in `directory` with `config`. Every rank must call this."""
    with ExitStack() as exit_stack:
        distributed.run_on_rank_zero(lambda: exit_stack.enter_context(directory.acquire_lock()))
        run = _restore_run(directory, config, distributed)
        state, changes = run.state, diff_configs(run.previous_config, run.state.config)
        final_test = _find_final_test(run)
        step = final_test["step"] if final_test else state.progress.step
        # Once training has ended, only these keys can still have an effect.
        effective_keys = ENVIRONMENT_KEYS if final_test else (*ENVIRONMENT_KEYS, *EVAL_KEYS)
        if (final_test or state.has_ended) and changes.keys() - effective_keys:
            raise InputError(
                f"{directory.path} is at step {step}, which leaves nothing to train. "
                f"{_format_extension_hint(run, final_test)}"
            )

        exit_stack.enter_context(translate_disk_full_errors(directory))
        trainer = Trainer(state, directory)
        trainer.save_sketches()
        _update_checkpoints(trainer, run, changes, is_finished=bool(final_test))
        is_validated = not state.progress.validation_pending
        truncate_metrics = partial(directory.metrics.truncate_after_step, step, is_validated)
        distributed.run_on_rank_zero(truncate_metrics)
        distributed.run_on_rank_zero(lambda: directory.write_config(state.config))
        # After config.yaml, which takes over the paths.
        distributed.run_on_rank_zero(lambda: _upgrade_checkpoints(directory, run))

        if final_test:
            hint = _format_extension_hint(run, final_test)
            log_message(f"{directory.path} is finished, at step {step}. {hint}.")
            _log_config_changes(trainer, changes)
            return Evaluation.from_record(final_test)
        _log_resume_summary(trainer, run, changes)
        return trainer.run(launch_time)


def _restore_run(
    directory: RunDirectory, config: Config, distributed: DistributedContext
) -> _RestoredRun:
    """Build the training state for `config` from the latest checkpoint in `directory`, if any."""
    checkpoint = distributed.run_on_rank_zero(lambda: _load_latest_checkpoint(directory))
    records = distributed.run_on_rank_zero(directory.metrics.read_records)

    def load_previous_config(fallback: Config) -> Config:
        saved_config = distributed.run_on_rank_zero(directory.load_saved_config)
        return make_paths_absolute(saved_config or fallback)

    if checkpoint is None:
        if any(record["split"] == "test" for record in records):
            raise InputError(
                f"{directory.path} contains a finished run without its checkpoints, and restarting "
                "would overwrite its results. To repeat it, train its config.yaml in another "
                "--work-dir"
            )
        previous_config = load_previous_config(config)
        validate_override_keys(diff_configs(previous_config, config), "resume")
        pretrained = load_pretrained_checkpoint(config, distributed)
        corpus, messages = load_initial_corpus(config, pretrained, distributed)
        for message in messages:
            log_message(message)
        state = TrainingState(config, corpus, distributed, pretrained)
        return _RestoredRun(state, previous_config, records)

    changes = diff_configs(checkpoint.config, config)
    if checkpoint.config.train.init_from == OMITTED_PATH:
        changes.pop("train.init_from", None)
    validate_override_keys(changes, "resume")
    corpus = load_distributed_corpus(config, distributed, vocabulary=checkpoint.vocabulary)
    _validate_fingerprints(corpus, checkpoint, config)
    state = TrainingState(config, corpus, distributed, checkpoint)
    if checkpoint.training:
        state.restore_from_checkpoint(checkpoint)
        previous_config = checkpoint.config
    else:
        state.restore_from_records(checkpoint.step, records)
        previous_config = load_previous_config(checkpoint.config)  # best.pt may predate a change
    return _RestoredRun(
        state,
        previous_config,
        records,
        checkpoint.path,
        is_weights_only=not checkpoint.training,
        is_recurrent_state_missing=checkpoint.is_recurrent_state_missing,
        is_checkpoint_outdated=_is_outdated(checkpoint, state),
    )


def _load_latest_checkpoint(directory: RunDirectory) -> Checkpoint | None:
    if not directory.last_checkpoint_path.exists():
        return _load_best_checkpoint(directory)
    try:
        return Checkpoint.load(directory.last_checkpoint_path)
    except InputError as error:
        if not directory.best_checkpoint_path.exists():
            raise
        raise InputError(
            f"{error}. To resume from best.pt with a new optimizer state, move that file away"
        ) from None


def _load_best_checkpoint(directory: RunDirectory) -> Checkpoint | None:
    path = directory.best_checkpoint_path
    return Checkpoint.load(path) if path.exists() else None


def _validate_fingerprints(corpus: Corpus, checkpoint: Checkpoint, config: Config) -> None:
    for name in ("train", "valid"):
        if not checkpoint.matches_split_fingerprint(corpus.splits[name]):
            raise InputError(
                f"the {name} split of data.source={config.data.source} differs from the one that "
                "this run started with. Set data.source to the original. Adding a file to a "
                "directory also changes its splits"
            )
    if not checkpoint.matches_split_fingerprint(corpus.splits["test"]):
        validate_source_encoding(corpus.source, corpus.config)
    checkpoint.warn_if_split_changed(corpus.splits["test"], config.data.source)


def _find_final_test(run: _RestoredRun) -> MetricRecord | None:
    """Return the test record that finished `run`, unless the new config extends the run."""
    test_records = [record for record in run.records if record["split"] == "test"]
    if not test_records:
        return None
    test_record = test_records[-1]
    if run.is_weights_only:
        is_latest = test_record is run.records[-1]
    else:
        is_latest = test_record["step"] == run.state.progress.step
    return test_record if is_latest and _list_required_changes(run, test_record) else None


def _format_extension_hint(run: _RestoredRun, test_record: MetricRecord | None) -> str:
    return f"To continue, {', and '.join(_list_required_changes(run, test_record))}"


def _list_required_changes(run: _RestoredRun, test_record: MetricRecord | None) -> list[str]:
    """Describe, for each limit that `run` has reached, the config change that extends it."""
    state, progress = run.state, run.state.progress
    validations_since_best = state.schedule.plateau.validations_since_best
    if test_record and run.is_weights_only:
        # best.pt may be from long before the final step, which only the records then show.
        progress = Progress(
            test_record["step"],
            seconds=test_record["seconds"] + 1e-3,  # it is rounded to milliseconds
            setup_seconds=test_record.get("overhead_seconds", 0),
        )
        first_step = max(test_record["best_step"] + 1, state.config.scheduler.warmup_step)
        validations_since_best = sum(
            record["split"] == "valid" and record["step"] >= first_step for record in run.records
        )
    required_changes = []
    if state.limits.is_reached(progress):
        required_changes.append("increase train.max_step, train.epochs or train.max_minutes")
    if state.limits.should_stop_early(validations_since_best):
        required_changes.append(f"set train.early_stop above {validations_since_best}, or to null")
    return required_changes


def _update_checkpoints(
    trainer: Trainer, run: _RestoredRun, changes: dict[str, str], is_finished: bool
) -> None:
    """Apply `changes` to the checkpoints, where further training would not rewrite them."""
    state, directory = trainer.state, trainer.directory
    has_corpus_changed = bool(changes.keys() & CORPUS_KEYS)
    validations = {record["step"]: record for record in run.records if record["split"] == "valid"}
    best_record = validations.get(state.progress.best_step)
    is_best_unprimed = best_record is not None and not best_record.get("primed")
    is_best_loss_stale = bool(changes.keys() & EVAL_KEYS) or run.is_weights_only or is_best_unprimed
    if not is_finished:
        _sync_best_checkpoint(trainer, is_best_loss_stale)
    if has_corpus_changed or is_best_loss_stale:
        state.distributed.run_on_rank_zero(lambda: _update_best_config(directory, state))
    is_revalidated = is_best_loss_stale and not is_finished
    is_last_stale = has_corpus_changed or is_revalidated or (changes and state.has_ended)
    if is_last_stale and not run.is_weights_only:
        # Not best.pt, which is already updated and may hold the tuned neural cache settings.
        trainer.save_last_checkpoint()


def _sync_best_checkpoint(trainer: Trainer, is_best_loss_stale: bool) -> None:
    """Make best.pt consistent with `progress.best_step` and `progress.best_loss`."""
    state, directory, progress = trainer.state, trainer.directory, trainer.state.progress
    best = state.distributed.run_on_rank_zero(lambda: _load_best_checkpoint(directory))
    if progress.is_at_best_step and not (best and best.step == progress.step):
        trainer.save_best_checkpoint()  # the run was killed between saving last.pt and best.pt
        best = state.build_weights_checkpoint()
    if best is None:
        if progress.best_step:
            trainer.reporter.log_line(
                f"{directory.best_checkpoint_path} is missing. The next validation will write it."
            )
        progress.best_step, progress.best_loss = 0, math.inf
        progress.validation_pending |= state.has_ended
    elif is_best_loss_stale:
        model = build_model_from_checkpoint(best).to(state.device)
        split = state.corpus.splits["valid"]
        result = evaluate_split(model, split, state.config, state.distributed)
        progress.best_step, progress.best_loss = best.step, result.loss
        state.schedule.plateau.best_loss = result.loss
        trainer.reporter.report_revalidation(state.add_repeat_rate(result), best.step)


def _update_best_config(directory: RunDirectory, state: TrainingState) -> None:
    """Copy the corpus and eval keys of `state` into best.pt, from which `eval` reads them."""
    best, config = _load_best_checkpoint(directory), state.config
    if best is None:
        return
    keys = filter(config.is_key_applicable, (*CORPUS_KEYS, *EVAL_KEYS))
    best_config = restore_config(best.config.to_flat_dict() | {key: config[key] for key in keys})
    if best_config != best.config:
        _rewrite_checkpoint(replace(best, config=best_config), state)


def _upgrade_checkpoints(directory: RunDirectory, run: _RestoredRun) -> None:
    """Rewrite the checkpoints of older formats, which reveal the training text and its path."""
    paths = [directory.best_checkpoint_path]
    if run.is_checkpoint_outdated:  # otherwise last.pt, which is large, need not be read again
        paths.append(directory.last_checkpoint_path)
    for path in filter(Path.exists, paths):
        checkpoint = Checkpoint.load(path)
        if _is_outdated(checkpoint, run.state):
            _rewrite_checkpoint(checkpoint, run.state)


def _is_outdated(checkpoint: Checkpoint, state: TrainingState) -> bool:
    is_old_format = checkpoint.format_version < FORMAT_VERSION
    return is_old_format or checkpoint.sketch_digest != state.sketch_digest


def _rewrite_checkpoint(checkpoint: Checkpoint, state: TrainingState) -> None:
    assert checkpoint.path
    rate, digest = state.corpus.splits["valid"].unknown_rate, state.sketch_digest
    replace(checkpoint, valid_unknown_rate=rate, sketch_digest=digest).save(checkpoint.path)


def _log_resume_summary(trainer: Trainer, run: _RestoredRun, changes: dict[str, str]) -> None:
    state, log_line = trainer.state, trainer.reporter.log_line
    if run.checkpoint_path is None:
        log_line("No checkpoint exists, so the run restarts from its config")
    elif run.is_weights_only:
        log_line(
            f"Resuming after step {state.progress.step} with a new optimizer state, since "
            f"{run.checkpoint_path} holds only weights. The results will differ from those of an "
            "uninterrupted run"
        )
    elif run.is_recurrent_state_missing:
        log_line(
            f"Resuming after step {state.progress.step} with an empty recurrent state, since the "
            f"recurrent-state file of {run.checkpoint_path} is missing or corrupt. The results "
            "will differ from those of an uninterrupted run"
        )
    else:
        log_line(f"Resuming after step {state.progress.step}")
    _log_config_changes(trainer, changes)
    old_rate = _compute_next_learning_rate(state, run.previous_config)
    new_rate = _compute_next_learning_rate(state, state.config)
    if old_rate != new_rate:
        log_line(f"  learning rate: {old_rate:.3g} -> {new_rate:.3g}")


def _log_config_changes(trainer: Trainer, changes: dict[str, str]) -> None:
    for key, change in changes.items():
        trainer.reporter.log_line(f"  {key}: {change}")


def _compute_next_learning_rate(state: TrainingState, config: Config) -> float:
    limits = TrainingLimits.from_config(config.train, len(state.batches))
    schedule = build_schedule(config)
    schedule.plateau = state.schedule.plateau
    progress = replace(state.progress, step=state.progress.step + 1)
    completed_fraction = limits.compute_completed_fraction(progress)
    return schedule.compute_learning_rate(progress.step, progress.epoch, completed_fraction)
