"""train.max_minutes, on a simulated clock that only forward passes and the setup advance."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import read_metrics, send_sigint

from lmtrain.models.language_model import LanguageModel
from lmtrain.training.executor import StepExecutor

TRAIN = "train --config tiny.yaml --work-dir run train.log_interval=1"
SETUP_SECONDS = 15
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


@pytest.fixture
def clock(monkeypatch, tiny_corpus):
    """A training step takes 2 s, and an evaluation batch 0.5 s."""
    clock, original_forward = SimpleNamespace(seconds=0.0), LanguageModel.forward
    for split, copy_count in (("valid", 10), ("test", 20)):
        path = tiny_corpus / f"{split}.txt"
        path.write_text(path.read_text() * copy_count)

    def forward(model, *args, **kwargs):
        clock.seconds += 2.0 if model.training else 0.5
        return original_forward(model, *args, **kwargs)

    def compile_step(*_):
        clock.seconds += SETUP_SECONDS

    monkeypatch.setattr(LanguageModel, "forward", forward)
    monkeypatch.setattr(StepExecutor, "prepare_static_step", compile_step)
    for name in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, name, lambda: clock.seconds)
    return clock


@pytest.mark.parametrize(
    "overrides",
    [
        "train.eval_interval=1000",
        *(f"train.eval_interval={interval}" for interval in (1, 7, 18, 19)),
        "eval.cache_size=9",
    ],
)
def test_command_ends_within_budget(run_cli, clock, overrides):
    run_cli(f"{TRAIN} train.max_minutes=2 {overrides}")
    assert clock.seconds == pytest.approx(120, rel=0.05)


def test_timed_schedule_spans_training_loop(run_cli, clock):
    run_cli(f"{TRAIN} train.max_minutes=2 train.eval_interval=1000")
    rates = [record["lr"] for record in read_metrics("run", "train")]
    assert rates[0] == pytest.approx(1e-2)
    assert rates[-1] < 1e-4


def test_resumed_run_counts_both_commands(run_cli, clock, after_step_callbacks):
    after_step_callbacks[5] = send_sigint
    run_cli(f"{TRAIN} train.max_minutes=2", expected_status=130)
    run_cli("resume --restart-dir run")
    assert clock.seconds == pytest.approx(120, rel=0.05)


def test_timed_run_stays_finished_without_last_checkpoint(run_cli, clock):
    run_cli(f"{TRAIN} train.max_minutes=2")
    assert "is finished" in run_cli("resume --restart-dir run").err
    Path("run/last.pt").unlink()
    assert "is finished" in run_cli("resume --restart-dir run").err


def test_budget_below_evaluation_time_warns_and_still_trains(run_cli, clock):
    assert "training gets only 10%" in run_cli(f"{TRAIN} train.max_minutes=0.7").err
    assert read_metrics("run", "test")[0]["step"] == 3
