"""Non-finite values, a full disk, and out-of-memory errors."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import assert_runs_identical, read_directory_files, read_metrics, send_sigint

from lmtrain.models.language_model import LanguageModel
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.training.executor import StepExecutor

TRAIN = "train --config tiny.yaml --work-dir"
RESUME = "resume --restart-dir run"
# A replayed CUDA graph would bypass a patched forward pass.
NO_GRAPH = "train.cuda_graph=false"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def read_checkpoint_files():
    return {
        name: content
        for name, content in read_directory_files("run").items()
        if name.endswith(".pt")
    }


@pytest.fixture
def nan_steps(monkeypatch):
    """Provide a set of the steps whose loss and layer memory become NaN."""
    steps, original_forward, original_run_step = set(), LanguageModel.forward, StepExecutor.run_step

    def forward_with_nan(*args, **kwargs):
        output, state = original_forward(*args, **kwargs)
        return (
            output._replace(hidden_states=output.hidden_states * torch.nan),
            replace(state, layer_memory=[memory * torch.nan for memory in state.layer_memory]),
        )

    def run_step(executor, batch, step, learning_rate):
        with monkeypatch.context() as patch:
            if step in steps:
                patch.setattr(LanguageModel, "forward", forward_with_nan)
            return original_run_step(executor, batch, step, learning_rate)

    monkeypatch.setattr(StepExecutor, "run_step", run_step)
    return steps


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_transient_nan_skips_steps(run_cli, nan_steps, precision, device):
    nan_steps.update({5, 6, 12})
    output = run_cli(f"{TRAIN} run train.precision={precision} train.device={device} {NO_GRAPH}")
    train_records = read_metrics("run", "train")
    assert [record.get("skipped_steps") for record in train_records] == [None, 2, 1]
    assert train_records[-1]["loss"] < train_records[0]["loss"]
    assert "skipped 3 of them" in output.err


@pytest.mark.parametrize(
    ("overrides", "step"), [("train.max_step=15", 15), ("train.max_step=99", 22)]
)
def test_persistent_nan_aborts_run(run_cli, nan_steps, overrides, step):
    run_cli(f"{TRAIN} run")
    files_before = read_checkpoint_files()
    nan_steps.update(range(13, 99))
    save_trigger = "train.eval_interval=50 train.checkpoint_minutes=1e-9"
    error = run_cli(f"{RESUME} {overrides} {save_trigger}", expected_status=1).err
    for text in (error, Path("run/train.log").read_text()):
        assert f"diverged at or before step {step}" in text
        assert "decrease train.clip or optimizer.lr" in text
    assert read_checkpoint_files() == files_before


@pytest.mark.parametrize(
    "save_trigger", ["", "train.checkpoint_minutes=1e-9", "train.eval_interval=1", "Ctrl-C"]
)
@pytest.mark.parametrize("lr", [1e3, 1e30])  # with 1e3, every value stays finite
def test_diverged_weights_are_not_saved(run_cli, after_step_callbacks, save_trigger, lr):
    for directory in ("reference", "run"):
        run_cli(f"{TRAIN} {directory}")
    files_before = read_checkpoint_files()
    if save_trigger == "Ctrl-C":
        after_step_callbacks[13], save_trigger = send_sigint, ""
    assert (
        "diverged" in run_cli(f"{RESUME} train.max_step=40 optimizer.lr={lr} {save_trigger}", 1).err
    )
    assert read_checkpoint_files() == files_before
    for directory in ("reference", "run"):
        stable_overrides = "train.max_step=40 optimizer.lr=1e-3 train.eval_interval=20"
        run_cli(f"resume --restart-dir {directory} {stable_overrides}")
    assert_runs_identical("run", "reference")


@pytest.mark.parametrize("max_file_size", [100, 3000, 20_000, 60_000])
def test_full_disk_preserves_last_checkpoint(run_cli, after_step_callbacks, max_file_size):
    """Simulate a full disk with RLIMIT_FSIZE, which also fails after a partial write."""
    resource = pytest.importorskip("resource")
    run_cli(f"{TRAIN} reference train.max_step=24")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    after_step_callbacks[15] = lambda: resource.setrlimit(
        resource.RLIMIT_FSIZE, (max_file_size, limits[1])
    )
    try:
        error = run_cli(f"{TRAIN} run train.max_step=24", expected_status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "lmtrain: cannot write in run: " in error
    assert error.endswith(f"lmtrain {RESUME}\n")
    assert Checkpoint.load(Path("run/last.pt")).step == 10
    assert not list(Path("run").glob("*.partial"))
    run_cli(RESUME)
    assert_runs_identical("run", "reference")


def test_full_disk_at_fsync_is_reported(run_cli, after_step_callbacks, monkeypatch):
    def fail_fsync(_):
        raise OSError(28, "No space left on device")

    after_step_callbacks[11] = lambda: monkeypatch.setattr(
        "lmtrain.utils.files.sync_descriptor", fail_fsync
    )
    for command in (f"{TRAIN} run", RESUME, f"{TRAIN} fine-tuned train.init_from=run"):
        assert "No space left on device" in run_cli(command, expected_status=1).err
    assert "Free disk space" in run_cli(RESUME, expected_status=1).err
    assert Checkpoint.load(Path("run/last.pt")).step == 10


@pytest.mark.parametrize(
    ("is_training", "override", "saved_step"),
    [(True, "train.batch_chunk=2", 10), (False, "eval.batch_size=2", 12)],
)
def test_oom_error_names_key_that_resume_accepts(
    run_cli, after_step_callbacks, monkeypatch, device, is_training, override, saved_step
):
    original_forward = LanguageModel.forward

    def forward(model, inputs, *args, **kwargs):
        if model.training == is_training and len(inputs) > 4:
            torch.empty(2**60, dtype=torch.uint8, device=device)
        return original_forward(model, inputs, *args, **kwargs)

    after_step_callbacks[11] = lambda: monkeypatch.setattr(LanguageModel, "forward", forward)
    error = run_cli(
        f"{TRAIN} run train.device={device} {NO_GRAPH}", expected_status=1
    ).err.splitlines()[-1]
    assert error.startswith("lmtrain: out of memory")
    assert override.partition("=")[0] in error
    assert f"Resuming after step {saved_step}" in run_cli(f"{RESUME} {override}").err


def test_oom_in_divergence_check_restores_training_mode(run_cli, after_step_callbacks, monkeypatch):
    original_forward, pending_errors = LanguageModel.forward, []

    def forward(model, *args, **kwargs):
        if not model.training and pending_errors:
            raise pending_errors.pop()
        return original_forward(model, *args, **kwargs)

    run_cli(f"{TRAIN} reference")
    monkeypatch.setattr(LanguageModel, "forward", forward)
    after_step_callbacks[3] = lambda: pending_errors.append(MemoryError)
    run_cli(f"{TRAIN} run train.checkpoint_minutes=1e-9")
    assert not pending_errors
    assert_runs_identical("run", "reference")


def test_oom_in_model_construction_names_size_keys(run_cli, monkeypatch):
    monkeypatch.setattr("lmtrain.training.setup.get_host_memory_bytes", lambda: 10**30)
    error = run_cli(f"{TRAIN} run model.d_inner=1e15", expected_status=1).err
    assert "out of memory for the model" in error
    assert "model.d_inner" in error


def test_oom_in_checkpoint_loading_is_reported_as_oom(run_cli, monkeypatch):
    run_cli(f"{TRAIN} run")
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    for command in (RESUME, "eval --ckpt run"):
        assert "out of memory" in run_cli(command, expected_status=1).err
