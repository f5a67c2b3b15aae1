from pathlib import Path

import pytest
from helpers import assert_runs_identical, read_metrics, send_sigint

TRAIN = "train --config tiny.yaml train.max_step=60 optimizer.lr=0.02 train.eval_interval=3"
RESUME = "resume --restart-dir run"
pytestmark = pytest.mark.usefixtures("corpus_with_rising_validation_loss", "plotting_disabled")


@pytest.mark.parametrize("validation_count", [1, 3])
def test_early_stop_ends_run_after_validations_without_improvement(run_cli, validation_count):
    output = run_cli(f"{TRAIN} --work-dir run train.early_stop={validation_count}")
    losses = [record["loss"] for record in read_metrics("run", "valid")]
    assert losses.index(min(losses)) == len(losses) - 1 - validation_count
    (test_record,) = read_metrics("run", "test")
    assert test_record["stopped_early"]
    assert test_record["loss"] == min(losses)
    assert "Stopped early" in output.err


def test_early_stop_ignores_validations_during_warmup(run_cli):
    run_cli(f"{TRAIN} --work-dir run train.early_stop=2 scheduler.warmup_step=45")
    (test_record,) = read_metrics("run", "test")
    assert test_record["best_step"] < 40
    assert test_record["step"] == 48


def test_early_stop_count_is_restored_on_resume(run_cli, after_step_callbacks):
    run_cli(f"{TRAIN} --work-dir reference train.early_stop=3")
    after_step_callbacks[read_metrics("reference")[-1]["step"] - 1] = send_sigint
    run_cli(f"{TRAIN} --work-dir run train.early_stop=3", expected_status=130)
    run_cli(RESUME)
    assert_runs_identical("run", "reference")


def test_resume_after_early_stop_requires_higher_limit(run_cli):
    run_cli(f"{TRAIN} --work-dir reference")
    run_cli(f"{TRAIN} --work-dir run train.early_stop=2")
    assert "is finished" in run_cli(RESUME).err
    assert "train.early_stop" in run_cli(f"{RESUME} train.max_step=99", expected_status=2).err
    Path("run/last.pt").rename("last.pt")
    assert "is finished" in run_cli(RESUME).err
    assert "above 2" in run_cli(f"{RESUME} train.early_stop=1", expected_status=2).err
    Path("last.pt").rename("run/last.pt")
    run_cli(f"{RESUME} train.early_stop=null")
    for split in ("train", "valid"):
        assert [record["loss"] for record in read_metrics("run", split)] == [
            record["loss"] for record in read_metrics("reference", split)
        ]
    assert not read_metrics("run", "test")[-1]["stopped_early"]
