"""Test curves.png, the compare command and TensorBoard output."""

import json
import shutil
import sys
import threading
import warnings
from pathlib import Path

import matplotlib
import pytest
from helpers import (
    SimulatedKillError,
    read_directory_files,
    read_metrics,
    simulate_kill,
    write_corpus,
)

TRAIN = "train --config tiny.yaml --work-dir"
pytestmark = pytest.mark.usefixtures("tiny_corpus")


def test_curves_are_plotted_before_training_ends(run_cli, after_step_callbacks, monkeypatch):
    monkeypatch.setattr("lmtrain.training.reporting._FIRST_PLOT_DELAY_SECONDS", 0)
    after_step_callbacks[5] = simulate_kill  # before the first validation
    with pytest.raises(SimulatedKillError):
        run_cli(f"{TRAIN} run")
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("plotting_disabled")
def test_compare_ranks_by_validation_loss_and_shows_differing_keys(run_cli):
    run_cli(f"{TRAIN} slow optimizer.lr=1e-4")
    run_cli(f"{TRAIN} fast")
    output = run_cli("compare slow fast")
    header, first_row, second_row = map(str.split, output.out.splitlines())
    assert header[:4] == ["rank", "run", "optimizer.lr", "vocabulary"]
    assert (first_row[:3], second_row[:3]) == (["1", "fast", "0.01"], ["2", "slow", "0.0001"])
    assert f"{read_metrics('fast', 'test')[0]['perplexity']:.2f}" in first_row[-4:]
    assert output.err == ""


@pytest.mark.usefixtures("plotting_disabled")
@pytest.mark.parametrize(
    "override", ["data.max_vocab=20", "data.source=other", "eval.max_steps=1", "eval.mem_len=0", ""]
)
def test_compare_with_incomparable_runs_omits_ranks(run_cli, after_step_callbacks, override):
    write_corpus(Path("other"))
    Path("other/valid.txt").write_text("w5 w6 w7")
    run_cli(f"{TRAIN} a")
    if override:
        run_cli(f"{TRAIN} b {override}")
    else:
        after_step_callbacks[1] = simulate_kill
        with pytest.raises(SimulatedKillError):
            run_cli(f"{TRAIN} b")
    output = run_cli("compare a b --plot out/both.png")
    assert [line.split()[:2] for line in output.out.splitlines()[1:]] == [
        ["-", "a"],
        [],
        ["-", "b"],
    ]
    assert "not ranked" in output.err
    assert Path("out/both.png").stat().st_size > 5000


@pytest.mark.usefixtures("corpus_with_rising_validation_loss")
def test_compare_after_change_of_eval_settings_shows_only_new_figures(run_cli):
    run_cli(f"{TRAIN} run train.eval_interval=2 model.init_std=0.3")
    old_best = min(record["perplexity"] for record in read_metrics("run", "valid"))
    run_cli("resume --restart-dir run train.max_step=16 eval.mem_len=0")
    expected = json.loads(run_cli("eval --ckpt run --split valid --json").out)["perplexity"]
    assert read_metrics("run", "test")[-1]["best_step"] <= 12
    assert f"{expected:.2f}" != f"{old_best:.2f}"
    assert run_cli("compare run").out.split()[-4] == f"{expected:.2f}"


@pytest.mark.usefixtures("plotting_disabled")
def test_kill_after_change_of_eval_settings_can_be_reverted(run_cli, after_step_callbacks):
    run_cli(f"{TRAIN} run")
    after_step_callbacks[13] = simulate_kill
    with pytest.raises(SimulatedKillError):
        run_cli("resume --restart-dir run train.max_step=16 eval.mem_len=0")
    assert "eval.mem_len: 0 -> unset" in run_cli("resume --restart-dir run eval.mem_len=null").err


@pytest.mark.usefixtures("plotting_disabled")
def test_compare_separates_unprimed_results_until_run_is_extended(run_cli):
    for name in ("old", "extended"):
        shutil.copytree(Path(__file__).parent / "format_4/momentum", name)
    shutil.copy(Path(__file__).parent / "format_3/book.txt", ".")
    run_cli("resume --restart-dir extended train.max_step=16")
    run_cli("train --config old/config.yaml --work-dir new")
    rows = [line.split()[:2] for line in run_cli("compare old extended new").out.splitlines()[1:]]
    assert rows == [["-", "old"], [], ["1", "extended"], ["2", "new"]]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows restricts directory names")
@pytest.mark.usefixtures("plotting_disabled")
def test_compare_escapes_and_truncates_run_names(run_cli):
    labels_by_name = {"$\\frac{$": "$\\frac{$", "_a\tb\x1b": "_a\\tb\\x1b", "紅": "\\u7d05"}
    labels_by_name["x" * 200] = "…" + "x" * 39
    for name in labels_by_name:
        assert "\x1b" not in run_cli([*TRAIN.split(), name]).err
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="error"):
        table = run_cli(["compare", *labels_by_name, "--plot", "c.svg"]).out
    assert all(
        f">{label}, " in Path("c.svg").read_text("utf-8") for label in labels_by_name.values()
    )
    assert "_a\\tb\\x1b" in table


@pytest.mark.usefixtures("plotting_disabled")
def test_compare_rejects_invalid_directory_or_plot_extension(run_cli):
    run_cli(f"{TRAIN} a")
    assert "corpus is not a run directory" in run_cli("compare a corpus", expected_status=2).err
    assert "must end in .png" in run_cli("compare a --plot b", expected_status=2).err


def create_event_reader():
    """Return the reader of the TensorBoard server's Python backend."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator("run/tensorboard")


def assert_events_match_metrics(reader):
    reader.Reload()
    for split in ("train", "valid", "test"):
        events, records = reader.Tensors(f"loss/{split}"), read_metrics("run", split)
        assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == [
            (record["step"], pytest.approx(record["loss"])) for record in records
        ]
        assert events[-1].wall_time - events[0].wall_time == pytest.approx(
            records[-1]["seconds"] - records[0]["seconds"], abs=1e-3
        )


@pytest.mark.usefixtures("plotting_disabled")
def test_tensorboard_after_kill_and_resume_has_each_step_once(run_cli, after_step_callbacks):
    initial_threads = set(threading.enumerate())
    after_step_callbacks[9] = simulate_kill
    with pytest.raises(SimulatedKillError):
        run_cli(f"{TRAIN} run train.tensorboard=true train.eval_interval=5")
    assert set(threading.enumerate()) <= initial_threads
    running_reader = create_event_reader().Reload()
    assert running_reader.Tensors("loss/train")[-1].step == 8  # the checkpoint is from step 5
    previous_files = read_directory_files("run/tensorboard")
    run_cli("resume --restart-dir run")
    assert set(threading.enumerate()) <= initial_threads
    assert previous_files.items() < read_directory_files("run/tensorboard").items()
    assert_events_match_metrics(running_reader)
    assert_events_match_metrics(create_event_reader())


@pytest.mark.usefixtures("plotting_disabled")
def test_tensorboard_enabled_on_resume_has_earlier_steps(run_cli):
    run_cli(f"{TRAIN} run")
    run_cli("resume --restart-dir run train.max_step=20 train.tensorboard=true")
    assert_events_match_metrics(create_event_reader())


@pytest.mark.usefixtures("plotting_disabled")
def test_tensorboard_replaces_event_file_of_earlier_release(run_cli):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    run_cli(f"{TRAIN} run")
    event = Event(step=4, summary={"value": [{"tag": "loss/train", "simple_value": 1.0}]})
    Path("run/tensorboard").mkdir()
    with Path("run/tensorboard/events.out.tfevents.1.lmtrain").open("wb") as file:
        RecordWriter(file).write(event.SerializeToString())
    run_cli("resume --restart-dir run train.max_step=20 train.tensorboard=true")
    assert_events_match_metrics(create_event_reader())


def test_train_without_tensorboard_package_suggests_installation(run_cli, monkeypatch):
    monkeypatch.setattr("lmtrain.config.validation.find_spec", lambda _: None)
    assert "pip install" in run_cli(f"{TRAIN} run train.tensorboard=true", expected_status=2).err
