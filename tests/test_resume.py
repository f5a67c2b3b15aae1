import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import (
    REPOSITORY_ROOT,
    REQUIRES_POSIX,
    SimulatedKillError,
    assert_identical,
    assert_runs_close,
    assert_runs_identical,
    load_weights,
    read_directory_files,
    read_metrics,
    send_sigint,
    simulate_kill,
    write_corpus,
)

from lmtrain.inference.evaluation import evaluate_split
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.training.trainer import Trainer

TRAIN = "train --config tiny.yaml --work-dir"
RESUME = "resume --restart-dir run"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


@pytest.mark.parametrize(
    "overrides",
    [
        "model.dropatt=0.1 scheduler.warmup_step=5",
        "model.kind=transformer optimizer.kind=sgd optimizer.momentum=0.9 scheduler.kind=step",
        "optimizer.kind=adagrad scheduler.kind=inv_sqrt model.sample_softmax=3",
        "optimizer.lr=0.5 scheduler.kind=dev_perf train.eval_interval=2",
        "model.sample_softmax=3 train.precision=fp16 scheduler.kind=constant",
        "model.sample_softmax=3 optimizer.kind=sgd train.batch_chunk=3",
    ],
)
def test_resume_after_every_step_matches_uninterrupted_run(
    run_cli, after_step_callbacks, overrides
):
    overrides += " train.epochs=2 train.bptt=12 train.varlen=true model.dropout=0.3"
    run_cli(f"{TRAIN} reference {overrides}")
    step_count = read_metrics("reference")[-1]["step"]
    after_step_callbacks.update(dict.fromkeys(range(1, step_count + 1), send_sigint))
    run_cli(f"{TRAIN} run {overrides}", expected_status=130)
    for _ in range(step_count - 1):
        run_cli(RESUME, expected_status=130)
    run_cli(RESUME)
    assert_runs_identical("run", "reference")


@pytest.mark.parametrize(
    "signal_number",
    [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")],
)
def test_signal_saves_checkpoint_and_prints_resume_command(
    run_cli, after_step_callbacks, signal_number
):
    after_step_callbacks[3] = lambda: signal.raise_signal(signal_number)
    handler = signal.getsignal(signal_number)
    if handler == signal.SIG_IGN and signal_number.name == "SIGHUP":
        pytest.skip("the tests run under nohup")
    output = run_cli([*TRAIN.split(), "my run"], expected_status=128 + signal_number)
    path = '"my run"' if os.name == "nt" else "'my run'"
    assert output.err.endswith(f"step 3. To continue:\n  lmtrain resume --restart-dir {path}\n")
    assert Checkpoint.load(Path("my run/last.pt")).step == 3
    assert signal.getsignal(signal_number) is handler


@REQUIRES_POSIX
def test_ignored_sighup_does_not_stop_run(run_cli, after_step_callbacks):
    after_step_callbacks[3] = lambda: signal.raise_signal(signal.SIGHUP)
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "test perplexity" in run_cli(f"{TRAIN} run").out
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


@REQUIRES_POSIX
def test_sigint_saves_checkpoint_when_stderr_pipe_is_closed():
    command = f"{TRAIN} run train.max_step=1e9 train.log_interval=1 train.eval_interval=1e9"
    arguments = [sys.executable, "-m", "lmtrain", *command.split()]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert any("ms/batch" in line for line in process.stderr)
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert Checkpoint.load(Path("run/last.pt")).step == read_metrics("run")[-1]["step"]


@pytest.mark.parametrize(("split", "step"), [("valid", 10), ("test", 12)])
def test_signal_interrupts_evaluation(run_cli, monkeypatch, split, step):
    results = []

    def evaluate_with_sigint(model, eval_split, *args):
        if eval_split.name == split:
            send_sigint()
        results.append(evaluate_split(model, eval_split, *args))
        return results[-1]

    run_cli(f"{TRAIN} reference")
    with monkeypatch.context() as patch:
        patch.setattr("lmtrain.training.trainer.evaluate_split", evaluate_with_sigint)
        assert f"saved at step {step}. " in run_cli(f"{TRAIN} run", expected_status=130).err
    assert results[-1].partial
    assert not read_metrics("run", split)
    with monkeypatch.context() as patch:  # kill between the metric record and the next save
        patch.setattr(Trainer, "save_checkpoints", simulate_kill)
        with suppress(SimulatedKillError):
            run_cli(RESUME)
    run_cli(RESUME)
    assert_runs_identical("run", "reference")


def test_resume_after_sigkill_matches_uninterrupted_run():
    overrides = "train.max_step=300 train.eval_interval=50 train.checkpoint_minutes=1e-3"
    script = [sys.executable, REPOSITORY_ROOT / "scripts/kill_and_resume.py", "--kills", "4"]
    arguments = ["--config", "tiny.yaml", "train.varlen=true", *overrides.split()]
    assert subprocess.check_output([*script, *arguments], text=True).startswith("kills: 4\n")


@pytest.mark.parametrize(
    "overrides",
    [
        "model.dropatt=0.1 train.precision=fp32",
        "model.sample_softmax=4 train.varlen=true train.batch_chunk=2 train.precision=fp16",
        "model.kind=transformer train.precision=bf16",
    ],
)
def test_resume_restores_device_state(run_cli, after_step_callbacks, device, overrides):
    # SGD does not amplify a GPU's nondeterministic sums, but a different dropout mask is detected.
    overrides += f" train.device={device} model.dropout=0.5 optimizer.kind=sgd optimizer.lr=0.1"
    run_cli(f"{TRAIN} reference {overrides}")
    after_step_callbacks[5] = send_sigint
    run_cli(f"{TRAIN} run {overrides}", expected_status=130)
    run_cli(RESUME)
    assert_runs_close("run", "reference", tolerance=1e-5 if "fp32" in overrides else 1e-3)


@pytest.mark.parametrize("step", [5, 19])  # before the first save, and after it
def test_resume_after_simulated_kill_matches_uninterrupted_run(run_cli, after_step_callbacks, step):
    run_cli(f"{TRAIN} reference train.max_step=24")
    after_step_callbacks[step] = simulate_kill
    with pytest.raises(SimulatedKillError):
        run_cli(f"{TRAIN} run train.max_step=24")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('\0\0\0 "seconds": 1.0}\n{"split": "tra')
    run_cli(RESUME)
    assert_runs_identical("run", "reference")


def test_resume_after_kill_between_checkpoints_restores_best(run_cli, monkeypatch):
    run_cli(f"{TRAIN} reference train.max_step=10")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "save_best_checkpoint", simulate_kill)
        with pytest.raises(SimulatedKillError):
            run_cli(f"{TRAIN} run train.max_step=10")
    run_cli(RESUME)
    assert_runs_identical("run", "reference")


def test_checkpoint_minutes_triggers_save(run_cli, after_step_callbacks):
    after_step_callbacks[7] = simulate_kill
    with pytest.raises(SimulatedKillError):
        run_cli(f"{TRAIN} run train.checkpoint_minutes=1e-9")
    assert Checkpoint.load(Path("run/last.pt")).step == 6


def test_extended_run_matches_longer_run(run_cli):
    run_cli(f"{TRAIN} reference scheduler.kind=constant train.epochs=3")
    run_cli(f"{TRAIN} first scheduler.kind=constant")
    Path("first").rename("run")
    run_cli(f"{RESUME} train.epochs=3")
    assert_identical(load_weights("run/last.pt"), load_weights("reference/last.pt"))


def test_extension_recomputes_schedule_and_logs_changes(run_cli):
    run_cli(f"{TRAIN} run")
    output = run_cli(f"{RESUME} train.max_step=26")
    assert "train.max_step: 12 -> 26" in output.err
    assert "learning rate: 0 -> 0.005" in output.err
    assert [record["step"] for record in read_metrics("run", "test")] == [12, 26]
    assert "max_step: 26" in Path("run/config.yaml").read_text()
    assert "is finished, at step 26" in run_cli(RESUME).err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.max_step=20 model.n_layer=3", "cannot change model.n_layer"),
        ("train.max_step=20 train.batch_size=4", "cannot change train.batch_size"),
        ("train.max_step=20 data.source=other", "differs from the one that this run started"),
        ("train.max_step=5", "at step 12"),
        ("optimizer.lr=1", "nothing to train"),
    ],
)
def test_resume_rejects_unsafe_or_ineffective_override(run_cli, overrides, message):
    write_corpus(Path("other"), seed=1)
    run_cli(f"{TRAIN} run")
    files_before = read_directory_files("run")
    assert message in run_cli(f"{RESUME} {overrides}", expected_status=2).err
    assert read_directory_files("run") == files_before


def test_resume_treats_config_edit_as_override(run_cli):
    run_cli(f"{TRAIN} run")
    config_path = Path("run/config.yaml")
    config_path.write_text(config_path.read_text().replace("max_step: 12", "max_step: 14"))
    assert "train.max_step: 12 -> 14" in run_cli(RESUME).err


@pytest.mark.parametrize("extension", ["", "train.max_step=40"])
def test_resume_accepts_moved_corpus(run_cli, corpus_with_rising_validation_loss, extension):
    run_cli(f"{TRAIN} run train.max_step=30 optimizer.lr=0.02")
    Path("corpus").rename("moved")
    assert "data.source" in run_cli(f"{RESUME} {extension}", expected_status=2).err
    test_output = run_cli(f"{RESUME} {extension} data.source=moved").out
    assert read_metrics("run", "test")[-1]["best_step"] < 30
    assert run_cli("eval --ckpt run").out == test_output
    assert Checkpoint.load(Path("run/last.pt")).config.data.source == str(Path("moved").resolve())
    assert "data.source" not in run_cli(RESUME).err


def test_resume_applies_and_logs_allowed_overrides(run_cli, after_step_callbacks):
    for directory in ("unchanged", "run"):
        after_step_callbacks[4] = send_sigint
        run_cli(f"{TRAIN} {directory}", expected_status=130)
    run_cli("resume --restart-dir unchanged")
    output = run_cli(f"{RESUME} model.dropout=0.4 model.dropatt=0.2 train.device=auto")
    for change in ("model.dropout: 0.1 -> 0.4", "model.dropatt: 0.0 -> 0.2", "cpu -> auto"):
        assert change in output.err
        assert change in Path("run/train.log").read_text()
    assert Checkpoint.load(Path("run/last.pt")).config.model.dropout == 0.4
    assert read_metrics("run")[0]["loss"] == read_metrics("unchanged")[0]["loss"]
    assert read_metrics("run")[1]["loss"] != read_metrics("unchanged")[1]["loss"]


def test_resume_with_new_eval_batch_size_recomputes_best_loss(
    run_cli, corpus_with_rising_validation_loss
):
    run_cli(f"{TRAIN} run train.max_step=30 optimizer.lr=0.02")
    run_cli(f"{RESUME} train.max_step=31 eval.batch_size=1")
    best = json.loads(run_cli("eval --ckpt run --split valid --json eval.batch_size=1").out)
    assert Checkpoint.load(Path("run/last.pt")).training["progress"]["best_loss"] == best["loss"]
    assert best["loss"] not in [record["loss"] for record in read_metrics("run", "valid")]


def test_resume_before_final_test_saves_eval_override(
    run_cli, monkeypatch, corpus_with_rising_validation_loss
):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_run_test", simulate_kill)
        with pytest.raises(SimulatedKillError):
            run_cli(f"{TRAIN} run train.max_step=30 optimizer.lr=0.02")
    result = run_cli(f"{RESUME} eval.bptt=3").out
    assert read_metrics("run", "test")[0]["best_step"] < 30
    assert read_metrics("run", "test")[0]["bptt"] == 3
    assert run_cli(RESUME).out == result
    assert run_cli("eval --ckpt run").out == result
    assert json.loads(run_cli("eval --ckpt run --json").out)["bptt"] == 3


def test_resume_with_dev_perf_ignores_earlier_plateaus(run_cli, corpus_with_rising_validation_loss):
    overrides = "scheduler.kind=constant optimizer.lr=0.02 train.eval_interval=2"
    run_cli(f"{TRAIN} run {overrides} train.max_step=30")
    assert read_metrics("run", "test")[0]["best_step"] < 26
    run_cli(f"{RESUME} scheduler.kind=dev_perf train.max_step=31")
    assert read_metrics("run", "train")[-1]["lr"] == 0.02


def test_resume_warns_about_changed_test_split(run_cli):
    run_cli(f"{TRAIN} run")
    Path("corpus/test.txt").write_text("w1 w2\n")
    assert "the test text differs" in run_cli(f"{RESUME} train.max_step=13").err


@pytest.mark.parametrize("line", [b"\xff\xfe\xfd", b"notes", b"[1]", b"{}"])
def test_resume_reports_invalid_metrics_line(run_cli, line):
    run_cli(f"{TRAIN} run")
    with Path("run/metrics.jsonl").open("ab") as file:
        file.write(line + b"\n")
    assert "metrics.jsonl, line 7" in run_cli(RESUME, expected_status=2).err
