"""Test the public Python API."""

import io
import logging
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml
from helpers import assert_runs_identical, read_metrics, send_sigint

import lmtrain as api

pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def train_resume_and_infer(run_directory):
    run = api.train("tiny.yaml", {"train.max_step": 3}, work_dir=run_directory)
    model = api.load(api.resume(run, ["train.max_step=5"]))
    return model.predict("w5"), model.generate(seed=1), model.score(["w5"]), model.evaluate()


def test_train_matches_cli_result(run_cli):
    overrides = {"model": {"cutoffs": [4], "tied": False}, "data.source": Path("corpus")}
    run = api.train(Path("tiny.yaml"), overrides | {"train.eval_interval": None})
    output = run_cli("train --config tiny.yaml --work-dir cli model.cutoffs=[4] model.tied=false")
    assert run.folder == Path("runs/tiny")
    assert output.out == f"{run.test}\n"
    assert run.test.perplexity == read_metrics("cli", "test")[0]["perplexity"]
    assert_runs_identical(run.folder, "cli")
    assert isinstance(api.load(run).module, torch.nn.Module)


def test_train_with_nested_and_dotted_dictionary_matches_file():
    config = yaml.safe_load(Path("tiny.yaml").read_text())
    config |= {"data": None, "data.source": Path("corpus"), "model.tied": False}
    run = api.train(config, {"train.max_step": 3})
    api.train("tiny.yaml", ["model.tied=false", "train.max_step=3"], work_dir="expected")
    assert run.folder == Path("runs/config")
    assert_runs_identical(run.folder, "expected")


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (api.train, [None], "config must be a path, .* or a dictionary, got NoneType"),
        (api.train, [["seed=1"]], "config must be .* got list"),
        (api.train, [{}], "no training limit"),
        (api.train, [{"train": {"max_steps": 9}}], "config dictionary: .* is train.max_step$"),
        (api.train, [{"train": 9}], "train is a section"),
        (api.train, [{1: 9}], "unknown key 1"),
        (api.train, [{"seed": {"a": 1}}], "seed must be a value"),
        (api.train, [{"seed": True}], "seed is 'True': must be a valid integer"),
        (api.train, [{"model": {"n_head": 1}, "model.n_head": 2}], "duplicate key model.n_head"),
        (api.train, ["tiny.yaml", None], "overrides must be a dictionary or a list"),
        (api.train, ["tiny.yaml", [("seed", 1)]], "overrides must be a dictionary or a list"),
        (api.load, [None], "expected a path, got NoneType"),
        (api.load, ["run", ["train.max_step=auto"]], "load cannot change train.max_step"),
        (api.evaluate, ["run", ["model.cutoffs=auto"]], "eval cannot change model.cutoffs"),
    ],
)
def test_invalid_argument_raises_input_error(function, arguments, message):
    with pytest.raises(api.InputError, match=message):
        function(*arguments)


def test_attribute_access_resolves_only_exported_names():
    assert all(getattr(api, name).__name__ == name for name in api.__all__)
    assert not hasattr(api, "tain")


def test_train_raises_on_unknown_key_or_sigint(after_step_callbacks):
    with pytest.raises(api.InputError, match=r"model\.n_layer"):
        api.train("tiny.yaml", {"model.n_layers": 1})
    after_step_callbacks[2] = send_sigint
    with pytest.raises(api.Interrupted):
        api.train("tiny.yaml", work_dir="run")
    assert api.resume("run").test.tokens == 138


def test_score_with_file_object_scores_each_line():
    model = api.load(api.train("tiny.yaml"))
    with Path("corpus/test.txt").open() as file:
        texts = [score.text for score in model.score(file)]
    assert texts == Path("corpus/test.txt").read_text().splitlines()


def test_score_with_file_object_rejects_overlong_line_before_reading_it():
    file = io.StringIO("w5\n" + "w5 " * 1_000_000)
    with pytest.raises(api.InputError, match="line 2 exceeds the limit"):
        api.load(api.train("tiny.yaml")).score(file)
    assert file.tell() < 2_500_000


@pytest.mark.parametrize(("kind", "expected"), [("sgd", 1.0), ("adagrad", 0.01), ("muon", 0.02)])
def test_optimizer_override_uses_and_logs_default_learning_rate(kind, expected):
    overrides = {"optimizer.kind": kind, "scheduler.kind": "constant", "train.max_step": 4}
    run = api.train("tiny.yaml", overrides)
    assert read_metrics(run.folder, "train")[0]["lr"] == pytest.approx(expected)
    assert f"default optimizer.lr={expected} for {kind}" in (run.folder / "train.log").read_text()


def test_pickled_model_returns_same_scores():
    model = api.load(api.train("tiny.yaml"))
    assert pickle.loads(pickle.dumps(model)).score("w5, w6") == model.score("w5, w6")


def test_api_ignores_and_preserves_caller_global_state():
    def get_global_state():
        return (
            torch.get_rng_state().tolist(),
            (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
            (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            torch.is_autocast_enabled("cpu"),
            [signal.getsignal(stop_signal) for stop_signal in (signal.SIGINT, signal.SIGTERM)],
            (logging.root.level, list(logging.root.handlers)),
            sys.modules["__main__"],
        )

    expected = train_resume_and_infer("baseline")
    torch.manual_seed(5)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.autocast("cpu"), torch.device("meta"):
            initial_state = get_global_state()
            assert train_resume_and_infer("run") == expected
            word_stream = api.load("run").stream()
            next(word_stream)
            assert get_global_state() == initial_state
    finally:
        torch.set_default_dtype(torch.float32)
    assert_runs_identical("run", "baseline")


def test_api_in_worker_thread_matches_main_thread():
    with ThreadPoolExecutor(1) as pool:
        actual = pool.submit(train_resume_and_infer, "run").result()
    assert actual == train_resume_and_infer("baseline")


def test_multi_device_train_without_main_guard_runs_script_once():
    Path("script.py").write_text(
        "import lmtrain\nprint('once')\n"
        "print(lmtrain.train('tiny.yaml', {'train.devices': 2, 'train.max_step': 1}).folder.name)"
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "once\ntiny\n"
