"""Test that checkpoints reveal neither paths nor word order, and that runs work without them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    SimulatedKillError,
    assert_identical,
    assert_runs_identical,
    load_weights,
    read_directory_files,
    send_sigint,
    simulate_kill,
    write_corpus,
)
from torch.utils._pytree import tree_leaves

import lmtrain
from lmtrain.runs.checkpoint import Checkpoint

TESTS_DIRECTORY = Path(__file__).parent
TRAIN = "train --config tiny.yaml model.copy_len=9 --work-dir"
RESUME = "resume --restart-dir run"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def assert_shareable(path):
    contents = torch.load(path)
    assert contents["format_version"] == 7
    assert contents["config"]["data.source"] == "<omitted>"
    for private_text in (Path.cwd().name, "private", "corpus"):
        assert private_text.encode() not in Path(path).read_bytes()
    leaves = tree_leaves(contents)
    assert not [leaf for leaf in leaves if isinstance(leaf, int) and leaf > 2**32]  # hashes
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    assert {tensor.dtype for tensor in tensors} <= {torch.float32, torch.uint8}  # no token ids
    assert not {"memory", "recurrent_state"} & set(contents["training"] or ())


def detects_overlap(run_cli, path):
    return "was trained on about 100%" in run_cli(f"eval --ckpt {path} --text corpus/train.txt").err


def test_checkpoints_hold_no_path_prompt_or_word_order(run_cli):
    run_cli(f"{TRAIN} private-base")
    run_cli(f"{TRAIN} private-run train.init_from=private-base train.prompt=private")
    lmtrain.load("private-run").save("private-copy.pt")
    paths = list(Path().glob("**/*.pt"))
    assert len(paths) == 5
    for path in paths:
        assert_shareable(path)


def test_checkpoint_of_named_corpus_evaluates_without_run_directory(run_cli):
    write_corpus(Path("named/ptb"))
    expected = run_cli(f"{TRAIN} run data.source=ptb").out
    shutil.copy("run/best.pt", "model.pt")
    assert run_cli("eval --ckpt model.pt").out == expected


def test_run_finds_corpus_from_another_working_directory(run_cli, monkeypatch):
    expected = run_cli(f"{TRAIN} run").out
    write_corpus(Path("elsewhere/corpus"), seed=1)
    monkeypatch.chdir("elsewhere")
    Path("link.pt").symlink_to("../run/best.pt")
    for path in ("../run", "../run/best.pt", "../run/last.pt", "link.pt"):
        assert run_cli(f"eval --ckpt {path}").out == expected
    assert f"{lmtrain.load('../run').evaluate()}\n" == expected
    assert run_cli("resume --restart-dir ../run").out == expected
    rerun = "train --config ../tiny.yaml model.copy_len=9 data.source=../corpus --work-dir ../run"
    assert run_cli(rerun).out == expected


@pytest.mark.parametrize("config_text", [None, "data: {source: corpus}", "not: [yaml"])
def test_checkpoint_without_its_config_requires_source(run_cli, config_text):
    expected = run_cli(f"{TRAIN} run").out
    Path("copy").mkdir()
    shutil.copy("run/best.pt", "copy")
    if config_text:
        Path("copy/config.yaml").write_text(config_text)
    assert "Pass data.source=PATH" in run_cli("eval --ckpt copy/best.pt", expected_status=2).err
    assert run_cli("eval --ckpt copy/best.pt data.source=corpus").out == expected


def test_overlap_check_uses_only_the_checkpoints_own_sketch(run_cli):
    run_cli(f"{TRAIN} run")
    run_cli(f"{TRAIN} other data.source={write_corpus(Path('other-corpus'), seed=1)}")
    shutil.copy("run/best.pt", "other/copy.pt")
    assert detects_overlap(run_cli, "other/copy.pt")
    shutil.rmtree("cache")
    assert detects_overlap(run_cli, "run")
    command = "eval data.source=corpus/train.txt --ckpt other/copy.pt"
    assert "its run's sketch.bin was not found" in run_cli(command).err
    Path("short.txt").write_text("w1 w2 w3 w4\n" * 25)
    assert "the split is too short" in run_cli("eval --ckpt run data.source=short.txt").err

    run_cli(f"{TRAIN} tuned train.init_from=other/copy.pt data.source=other-corpus")
    assert "fine-tuned from" in run_cli("eval --ckpt tuned data.source=short.txt").err


@pytest.mark.parametrize(
    "target",
    [
        "lmtrain.runs.checkpoint.write_archive",
        "lmtrain.runs.checkpoint.write_checkpoint",
        "lmtrain.runs.directory.RunDirectory.remove_other_recurrent_states",
    ],
)
def test_kill_within_save_resumes_exactly(run_cli, after_step_callbacks, monkeypatch, target):
    overrides = "train.eval_interval=3 train.max_step=8"
    run_cli(f"{TRAIN} reference {overrides}")
    with monkeypatch.context() as patch:
        after_step_callbacks[6] = lambda: patch.setattr(target, simulate_kill)
        with pytest.raises(SimulatedKillError):
            run_cli(f"{TRAIN} run {overrides}")
    assert "empty recurrent state" not in run_cli(RESUME).err
    assert_runs_identical("run", "reference")
    assert len(list(Path("run").glob("recurrent-state-*"))) == 1


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: torch.save({}, path)])
def test_resume_without_recurrent_state_reports_it(run_cli, after_step_callbacks, corrupt_file):
    after_step_callbacks[3] = send_sigint
    run_cli(f"{TRAIN} run", expected_status=130)
    corrupt_file(*Path("run").glob("recurrent-state-*"))
    assert "after step 3 with an empty recurrent state" in run_cli(RESUME).err


@pytest.mark.parametrize("name", ["format_1/transformer_xl", "format_6/recipe"])
def test_resume_of_finished_old_run_cleans_checkpoints(run_cli, name):
    shutil.copytree(TESTS_DIRECTORY / name, "run")
    expected = lmtrain.evaluate("run").loss
    assert "is finished" in run_cli(RESUME).err
    for file_name in ("best.pt", "last.pt"):
        assert_shareable(f"run/{file_name}")
    assert lmtrain.evaluate("run").loss == expected
    shutil.rmtree("cache")
    assert detects_overlap(run_cli, "run")
    expected_files = read_directory_files("run")
    run_cli(RESUME)
    assert read_directory_files("run") == expected_files


def test_resume_of_old_run_moves_pretrained_hashes_to_run_directory(run_cli):
    shutil.copytree(TESTS_DIRECTORY / "format_6/recipe", "run")
    for path in Path("run").glob("*.pt"):
        contents = torch.load(path)
        contents["config"]["data.source"] = str(Path("corpus").resolve())
        hashes = [1, 2, 3, *contents["seen"]]
        torch.save(contents | {"seen": hashes, "checksums": {}}, path)
    run_cli(RESUME)
    shutil.rmtree("cache")
    for path in Path("run").glob("*.pt"):
        assert_shareable(path)
        assert list(Checkpoint.load(path).sketches["by_vocab_size"].values()) == [hashes]


def test_model_save_cleans_old_file_and_keeps_its_results(run_cli):
    shutil.copy(TESTS_DIRECTORY / "format_6/recipe/best.pt", "model.pt")
    expected = json.loads(run_cli("eval --ckpt model.pt --json").out)
    lmtrain.load("model.pt", {"eval.bptt": 2}).save("model.pt")
    assert_shareable("model.pt")
    assert json.loads(run_cli("eval --ckpt model.pt --json data.source=corpus").out) == expected
    assert detects_overlap(run_cli, "model.pt")


def test_model_save_writes_changed_weights_without_training_state():
    model = lmtrain.load(TESTS_DIRECTORY / "format_6/recipe/last.pt")
    next(model.module.parameters()).data.mul_(2)
    model.save("out/model.pt")
    assert_identical(load_weights("out/model.pt"), dict(model.module.state_dict()))
    assert list(read_directory_files("out")) == ["model.pt"]
    assert torch.load("out/model.pt")["training"] is None
