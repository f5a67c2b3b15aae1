import json
import math
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import SimulatedKillError, assert_identical, load_weights, read_metrics, simulate_kill

from lmtrain.config import resolution
from lmtrain.config.resolution import load_config

TRAIN = "train --config tiny.yaml --work-dir run"
pytestmark = pytest.mark.usefixtures("tiny_corpus")


def test_train_writes_run_directory_and_output(run_cli):
    output = run_cli(TRAIN)
    names = {"config.yaml", "train.log", "metrics.jsonl", "curves.png", "last.pt", "best.pt"}
    (state_path,) = Path("run").glob("recurrent-state-*.bin")
    names |= {".lock", "sketch.bin", state_path.name}
    assert {path.name for path in Path("run").iterdir()} == names
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")

    records = read_metrics("run")
    assert [(record["split"], record["step"], record["epoch"]) for record in records] == [
        ("train", 4, 1),
        ("train", 8, 1),
        ("valid", 10, 1),
        ("train", 12, 2),
        ("valid", 12, 2),
        ("test", 12, 2),
    ]
    assert all(
        record["perplexity"] == pytest.approx(math.exp(record["loss"])) for record in records
    )
    assert records[0]["lr"] == pytest.approx(0.0075)
    assert min(records[0]["grad_norm"], records[0]["tokens_per_second"]) > 0

    log = Path("run/train.log").read_text()
    values = load_config("run/config.yaml").to_flat_dict()
    assert log.startswith("".join(f"{key}: {value}\n" for key, value in values.items()))
    assert "of them in the layers" in log
    assert "epoch 2 | step 12 | batch 2/10 | lr 0 | " in log

    assert output.out.startswith(f"test perplexity {records[-1]['perplexity']:.2f} |")
    assert output.out.endswith("| 138 tokens | 0.00% unknown | 28% repeated\n")
    assert "ms/batch" in output.err
    assert "\r" not in output.err


@pytest.mark.usefixtures("plotting_disabled")
class TestWithoutPlots:
    @pytest.mark.parametrize("kind", ["transformer", "transformer_xl"])
    @pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 2), ("adam", 0.02), ("adagrad", 0.05)])
    def test_training_converges_without_beating_entropy_bound(self, run_cli, kind, optimizer, lr):
        run_cli(
            f"{TRAIN} model.kind={kind} optimizer.kind={optimizer} optimizer.lr={lr} "
            "model.cutoffs=[] model.div_val=1 train.max_step=100 train.eval_interval=100"
        )
        # One token in six is uniform over 20 words, so a lower perplexity means leaked targets.
        assert 20 ** (1 / 6) < read_metrics("run", "test")[0]["perplexity"] < 6

    def test_saved_config_reproduces_run_from_another_directory(self, run_cli, monkeypatch):
        run_cli(f"{TRAIN} model.dropout=0.3")
        monkeypatch.chdir("run")
        run_cli("train --config config.yaml --work-dir repeated")
        assert_identical(load_weights("repeated/last.pt"), load_weights("last.pt"))

    def test_final_test_uses_best_checkpoint(self, run_cli, corpus_with_rising_validation_loss):
        run_cli(f"{TRAIN} train.max_step=60 optimizer.lr=0.02")
        best = min(read_metrics("run", "valid"), key=lambda record: record["loss"])
        (test_record,) = read_metrics("run", "test")
        assert test_record["best_step"] == best["step"] < 60
        assert test_record["loss"] == best["loss"]
        assert json.loads(run_cli("eval --ckpt run --json").out)["loss"] == best["loss"]
        assert json.loads(run_cli("eval --ckpt run/last.pt --json").out)["loss"] > best["loss"]

    @pytest.mark.parametrize(
        ("limit", "step_count"), [("max_step=1", 1), ("epochs=2", 20), ("max_minutes=1e-9", 1)]
    )
    def test_every_limit_ends_with_validation_and_test(self, run_cli, limit, step_count):
        run_cli(f"{TRAIN} train.{limit} scheduler.warmup_step=100")
        final_records = [(record["split"], record["step"]) for record in read_metrics("run")[-3:]]
        assert final_records == [("train", step_count), ("valid", step_count), ("test", step_count)]

    def test_memory_resets_at_epoch_boundary(self, run_cli):
        for step_count, expected_length in ((10, 75), (11, 8)):
            run_cli(f"{TRAIN}{step_count} train.max_step={step_count} model.mem_len=500")
            state = torch.load(*Path(f"run{step_count}").glob("recurrent-state-*.bin"))
            assert state["valid_length"].tolist() == [expected_length] * 8
            assert [layer.shape for layer in state["layer_memory"]] == [(8, 75, 16)] * 2

    def test_default_run_directories_are_numbered(self, run_cli):
        for _ in range(2):
            run_cli("train --config tiny.yaml train.max_step=1")
        assert sorted(path.name for path in Path("runs").iterdir()) == ["tiny", "tiny-2"]

    def test_terminal_shows_progress_bar_instead_of_step_lines(self, run_cli, monkeypatch):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        stderr = run_cli(TRAIN).err
        assert all(text in stderr for text in ("%|", " left, ppl ", "tokens/s"))
        assert "ms/batch" not in stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.cutoffs=[5,99]", "below the vocabulary size, 26"),
        ("train.batch_size=9999", "training tokens (606)"),
        ("train.max_step=null", "no training limit"),
        ("data.source=nowhere", "nowhere"),
    ],
)
def test_invalid_config_creates_no_directory(run_cli, override, message):
    assert message in run_cli(f"{TRAIN} {override}", expected_status=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(("override", "expected_count"), [("", 1), ("model.dropout=auto", 2)])
def test_train_resolves_config_again_only_for_auto_values(
    run_cli, monkeypatch, override, expected_count
):
    resolve_settings = Mock(wraps=resolution._resolve_settings)
    monkeypatch.setattr(resolution, "_resolve_settings", resolve_settings)
    monkeypatch.setattr("lmtrain.training.trainer.Trainer.run", simulate_kill)
    with pytest.raises(SimulatedKillError):
        run_cli(f"{TRAIN} {override}")
    assert resolve_settings.call_count == expected_count


def test_unavailable_device_is_rejected(run_cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "train.device is cuda" in run_cli(f"{TRAIN} train.device=cuda", expected_status=2).err


def test_perplexity_overflow_is_reported_as_divergence(run_cli):
    assert (
        "diverged at or before step 10"
        in run_cli(f"{TRAIN} optimizer.lr=300", expected_status=1).err
    )
    record = read_metrics("run", "train")[-1]
    assert record["loss"] > 710
    assert record["perplexity"] is None
