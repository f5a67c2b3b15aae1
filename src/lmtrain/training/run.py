"""Start a run, or continue the one with the same config that its directory already holds."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from lmtrain.config.resolution import ConfigRequest
from lmtrain.config.schema import Config
from lmtrain.config.validation import diff_configs, validate_training_config
from lmtrain.distributed.context import DistributedContext, launch_workers
from lmtrain.errors import InputError, translate_oom_errors
from lmtrain.inference.evaluation import Evaluation
from lmtrain.runs.directory import RunDirectory
from lmtrain.training.resume import continue_run
from lmtrain.training.setup import (
    MODEL_SIZE_HINT,
    check_memory_capacity,
    load_initial_corpus,
    load_pretrained_checkpoint,
    make_paths_absolute,
    resolve_absolute_paths,
)
from lmtrain.training.state import TrainingState
from lmtrain.training.trainer import Trainer, translate_disk_full_errors


def start_run(
    request: ConfigRequest, run_path: Path | None, config_name: str, launch_time: float
) -> tuple[Path, Evaluation]:
    """Train in `run_path`, or in a new runs/`config_name`. Return that path and the test result."""
    request = request.replace_paths(resolve_absolute_paths(request.config))
    job = partial(_start_or_continue_run, request, run_path, config_name, launch_time)
    return launch_workers(job, request.config.train.devices)


def _start_or_continue_run(
    request: ConfigRequest,
    run_path: Path | None,
    config_name: str,
    launch_time: float,
    distributed: DistributedContext,
) -> tuple[Path, Evaluation]:
    if run_path is not None:
        directory = RunDirectory(run_path)
        saved_config = distributed.run_on_rank_zero(lambda: _load_existing_config(directory))
        if saved_config:
            if request.config.train.init_from:
                # saved_config has the pretrained architecture, so that checkpoint may be deleted.
                request = request.apply_pretrained_config(saved_config)
            config = validate_training_config(request.apply_run_config(saved_config).config)
            validate = partial(_validate_same_config, directory, saved_config, config)
            distributed.run_on_rank_zero(validate)
            return run_path, continue_run(directory, config, launch_time, distributed)
    return _start_new_run(request, run_path, config_name, launch_time, distributed)


def _load_existing_config(directory: RunDirectory) -> Config | None:
    """Return the config of the run in `directory`, or None if a new run can use it."""
    config = directory.load_saved_config()
    if config:
        return make_paths_absolute(config)
    directory.validate_unused()
    return None


def _validate_same_config(directory: RunDirectory, saved_config: Config, config: Config) -> None:
    changes = diff_configs(saved_config, config)
    changes.pop("train.prompt", None)  # it does not affect training
    if changes:
        summary = ", ".join(f"{key}: {change}" for key, change in changes.items())
        raise InputError(
            f"{directory.path} already contains a run with a different config ({summary}). "
            "Choose another --work-dir, or continue that run with lmtrain resume"
        )


@translate_oom_errors("for the model", MODEL_SIZE_HINT)
def _start_new_run(
    request: ConfigRequest,
    run_path: Path | None,
    config_name: str,
    launch_time: float,
    distributed: DistributedContext,
) -> tuple[Path, Evaluation]:
    # All validation precedes the creation of the directory, so that an error leaves none behind.
    pretrained = load_pretrained_checkpoint(request.config, distributed)
    if pretrained:
        request = request.apply_pretrained_config(pretrained.config)
    check_memory_capacity(request.config, None, distributed)

    corpus, messages = load_initial_corpus(request.config, pretrained, distributed)
    auto_values = request.compute_auto_values(len(corpus.splits["train"]), len(corpus.vocabulary))
    config = validate_training_config(request.fill_auto_values(auto_values).config)
    if auto_values:
        overrides = (f"{key}={value}".replace(" ", "") for key, value in auto_values.items())
        messages.append(f"Auto values for this corpus: {' '.join(overrides)}")
    check_memory_capacity(config, len(corpus.vocabulary), distributed)

    state = TrainingState(config, corpus, distributed, pretrained)
    with ExitStack() as exit_stack:

        def create_directory() -> RunDirectory:
            if run_path:
                directory = RunDirectory(run_path)
            else:
                directory = RunDirectory.create_numbered(Path("runs", config_name))
            exit_stack.enter_context(directory.acquire_lock())
            directory.validate_unused()
            directory.write_config(state.config)
            return directory

        trainer = Trainer(state, distributed.run_on_rank_zero(create_directory))
        for message in request.describe_reset_values() + messages:
            trainer.reporter.log_line(message)
        with translate_disk_full_errors(trainer.directory):
            trainer.save_sketches()
            if pretrained:
                trainer.save_checkpoints()  # so that resuming does not depend on train.init_from
        return trainer.directory.path, trainer.run(launch_time)
