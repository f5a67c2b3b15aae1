"""Test `train` and `resume` on run directories that are locked, finished or incomplete."""

import errno
import shutil
from pathlib import Path

import portalocker
import pytest
import torch
from helpers import (
    SimulatedKillError,
    assert_runs_identical,
    read_directory_files,
    read_metrics,
    send_sigint,
    simulate_kill,
)

from lmtrain.runs.directory import RunDirectory

TRAIN = "train --config tiny.yaml --work-dir"
RESUME = "resume --restart-dir run"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def test_repeated_train_command_resumes_run(run_cli, after_step_callbacks):
    command = f"{TRAIN} run train.max_step=24"
    expected_stdout = run_cli(f"{TRAIN} baseline train.max_step=24").out
    after_step_callbacks.update({3: simulate_kill, 7: send_sigint, 15: simulate_kill})
    with pytest.raises(SimulatedKillError):
        run_cli(command)
    assert "restarts from its config" in run_cli(command, expected_status=130).err
    with pytest.raises(SimulatedKillError):
        run_cli(command)
    assert "Resuming after step 10" in run_cli(command).err
    assert_runs_identical("run", "baseline")

    expected_files = read_directory_files("run")
    for repeated_command in (command, RESUME):
        output = run_cli(repeated_command)
        assert "is finished, at step 24" in output.err
        assert (output.out, read_directory_files("run")) == (expected_stdout, expected_files)


@pytest.mark.parametrize("override", ["seed=1", "optimizer.lr=0.1", "model.kind=transformer"])
def test_train_in_existing_run_rejects_different_config(run_cli, after_step_callbacks, override):
    after_step_callbacks[3] = send_sigint
    run_cli(f"{TRAIN} run", expected_status=130)
    expected_files = read_directory_files("run")
    error = run_cli(f"{TRAIN} run {override}", expected_status=2).err
    assert f"{override.partition('=')[0]}: " in error
    assert read_directory_files("run") == expected_files


def test_directory_with_user_written_config_is_rejected_unmodified(run_cli):
    Path("user").mkdir()
    shutil.copy("tiny.yaml", "user/config.yaml")
    expected_files = read_directory_files("user")
    assert "already contains" in run_cli("train --config user/config.yaml --work-dir user", 2).err
    assert "not a run directory" in run_cli("resume --restart-dir user", 2).err
    assert read_directory_files("user") == expected_files


def test_resume_with_only_config_restarts_and_rejects_model_change(run_cli):
    run_cli(f"{TRAIN} baseline")
    Path("run").mkdir()
    shutil.copy("baseline/config.yaml", "run")
    assert (
        "cannot change model.n_layer" in run_cli(f"{RESUME} model.n_layer=1", expected_status=2).err
    )
    run_cli(RESUME)
    assert_runs_identical("run", "baseline")


def test_train_after_kill_during_setup_writes_log_and_deletes_own_partial_files(
    run_cli, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "append_log", simulate_kill)
        with pytest.raises(SimulatedKillError):
            run_cli(f"{TRAIN} run")
    for name in ("last.pt", "config.yaml", "recurrent-state-1a.bin", "notes"):
        Path(f"run/.{name}.3c.partial").touch()
    run_cli(f"{TRAIN} run")
    assert Path("run/train.log").read_text().startswith("seed: 1111\n")
    assert [path.name for path in Path("run").glob("*.partial")] == [".notes.3c.partial"]


def test_locked_directory_rejects_writers_and_allows_readers(run_cli, after_step_callbacks):
    def run_concurrent_commands():
        expected_files = read_directory_files("run")
        for command in (RESUME, f"{TRAIN} run"):
            assert "another process is training in run" in run_cli(command, expected_status=2).err
        assert "valid perplexity" in run_cli("eval --ckpt run --split valid").out
        assert read_directory_files("run") == expected_files

    after_step_callbacks[11] = run_concurrent_commands
    run_cli(f"{TRAIN} run")
    assert not after_step_callbacks


def test_train_rejects_file_system_without_locking(run_cli, monkeypatch):
    def raise_lock_error(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(portalocker.portalocker, "LOCKER", raise_lock_error)
    error = run_cli(f"{TRAIN} run", expected_status=2).err
    assert f"cannot lock files ([Errno {errno.ENOSYS}] Function not implemented), so" in error
    assert "-o flock" in error


@pytest.mark.parametrize("step", [7, 10])  # mid-epoch and at the epoch boundary
@pytest.mark.parametrize("keep_only_best", [False, True])
def test_resume_from_best_checkpoint_continues_at_its_step(
    run_cli, after_step_callbacks, step, keep_only_best
):
    # Without dropout, memory or optimizer state, resuming only has to restore the batch index,
    # the learning rate and the metrics, so the losses must equal those of an uninterrupted run.
    overrides = (
        "model.kind=transformer model.dropout=0 optimizer.kind=sgd optimizer.lr=0.5 "
        f"train.log_interval=1 train.eval_interval={step} train.max_step=24"
    )
    run_cli(f"{TRAIN} baseline {overrides}")
    after_step_callbacks[step + 2] = send_sigint
    run_cli(f"{TRAIN} run {overrides}", expected_status=130)
    for path in Path("run").iterdir():
        if path.name == "last.pt" or (keep_only_best and path.name != "best.pt"):
            path.unlink()
    if keep_only_best:
        assert "Pass data.source=PATH" in run_cli(RESUME, expected_status=2).err
    output = run_cli(f"{RESUME} data.source=corpus" if keep_only_best else RESUME)
    assert f"after step {step} with a new optimizer state" in output.err
    deleted_record_count = step + 1 if keep_only_best else 0
    expected_losses = [record["loss"] for record in read_metrics("baseline")[deleted_record_count:]]
    assert [record["loss"] for record in read_metrics("run")] == expected_losses


def test_resume_without_training_state_keeps_best_checkpoint(
    run_cli, corpus_with_rising_validation_loss
):
    expected_stdout = run_cli(f"{TRAIN} run train.max_step=30 optimizer.lr=0.02").out
    torch.save(torch.load("run/last.pt") | {"training": None}, "run/last.pt")
    output = run_cli(f"{RESUME} train.max_step=40")
    assert "after step 30 with a new optimizer state" in output.err
    assert output.out == expected_stdout


def test_resume_finished_run_without_checkpoints_does_not_retrain(
    run_cli, corpus_with_rising_validation_loss
):
    expected_stdout = run_cli(f"{TRAIN} run train.max_step=30 optimizer.lr=0.02").out
    expected_records = read_metrics("run")
    Path("run/last.pt").unlink()
    output = run_cli(RESUME)
    assert ("is finished, at step 30" in output.err, output.out) == (True, expected_stdout)
    Path("run/best.pt").unlink()
    assert "without its checkpoints" in run_cli(RESUME, expected_status=2).err
    assert read_metrics("run") == expected_records


@pytest.mark.parametrize("step", [11, 12])
def test_resume_without_best_checkpoint_selects_new_best(run_cli, after_step_callbacks, step):
    after_step_callbacks[step] = send_sigint
    run_cli(f"{TRAIN} run", expected_status=130)
    Path("run/best.pt").unlink()
    assert "best.pt is missing" in run_cli(RESUME).err
    assert read_metrics("run", "test")[0]["best_step"] == 12


def test_resume_with_corrupt_last_checkpoint_fails_and_suggests_best(run_cli):
    run_cli(f"{TRAIN} run")
    Path("run/last.pt").write_bytes(b"")
    error = run_cli(f"{RESUME} train.max_step=20", expected_status=2).err
    assert "last.pt is corrupt" in error
    assert "To resume from best.pt" in error
