import gc
import os
from importlib import import_module
from pathlib import Path

import pytest
from helpers import REQUIRES_GPU, TINY_CONFIG_YAML, write_corpus

from lmtrain.cli import main
from lmtrain.training.trainer import Trainer

_DATA_DIRECTORY = os.environ.get("LMTRAIN_DATA")
_WIKITEXT_2_DIRECTORY = Path(_DATA_DIRECTORY, "wikitext-2").resolve() if _DATA_DIRECTORY else None


def pytest_collection_finish():
    """Exempt torch's modules from garbage collection, which would otherwise scan them each time."""
    import_module("torch._dynamo")  # every optimizer imports it
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Give each test its own working directory and cache, and prevent corpus downloads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LMTRAIN_DATA", str(tmp_path / "named"))
    (tmp_path / "named" / "wikitext-2").mkdir(parents=True)


@pytest.fixture
def wikitext_2_directory(monkeypatch):
    if _WIKITEXT_2_DIRECTORY is None or not _WIKITEXT_2_DIRECTORY.is_dir():
        pytest.skip("requires WikiText-2 in $LMTRAIN_DATA/wikitext-2")
    monkeypatch.setenv("LMTRAIN_DATA", str(_WIKITEXT_2_DIRECTORY.parent))
    return _WIKITEXT_2_DIRECTORY


@pytest.fixture
def tiny_corpus(tmp_path):
    """Write tiny.yaml and its corpus to the working directory, and return the corpus path."""
    (tmp_path / "tiny.yaml").write_text(TINY_CONFIG_YAML)
    return write_corpus(tmp_path / "corpus")


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs `command` in-process and returns its stdout and stderr."""

    def run_command(command, expected_status=0):
        actual_status = main(command.split() if isinstance(command, str) else command)
        captured = capsys.readouterr()
        assert actual_status == expected_status, captured.err
        return captured

    return run_command


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=REQUIRES_GPU)])
def device(request):
    """Run the test on the CPU and, if a GPU is available, on CUDA."""
    return request.param


@pytest.fixture
def after_step_callbacks(monkeypatch):
    """Return a dictionary from step number to a callback that runs once, after that step."""
    callbacks, original_run_step = {}, Trainer._run_step

    def run_step(trainer):
        learning_rate = original_run_step(trainer)
        callbacks.pop(trainer.state.progress.step, lambda: None)()
        return learning_rate

    monkeypatch.setattr(Trainer, "_run_step", run_step)
    return callbacks


@pytest.fixture
def corpus_with_rising_validation_loss(tiny_corpus):
    """Reverse the word order in the held-out splits, so that training raises their loss."""
    for split in ("valid", "test"):
        (tiny_corpus / f"{split}.txt").write_text("w9 w8 w7 w6 w5 w4 w3\n" * 9)


@pytest.fixture
def plotting_disabled(monkeypatch):
    """Skip the plots, which take longer than a run of tiny.yaml."""
    monkeypatch.setattr("lmtrain.training.reporting.plot_training_curves", lambda *_: None)
