import json
import os
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, read_metrics, send_sigint

from lmtrain.errors import InputError
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.utils.files import open_atomic

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = Path(__file__).parent / "format_2"
# The results of release 0.6.0 at eval.batch_size=1, which every batch size now gives.
CONTIGUOUS_PERPLEXITIES = json.loads(
    (Path(__file__).parent / "contiguous_perplexities.json").read_text()
)


@pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("format_1/transformer", 1e-4),
        ("format_1/transformer_xl", 1e-4),
        ("format_2/two_workers", 1e-4),
        ("format_2/fp16", 3e-3),  # CPUs differ in how they round it
        ("format_3/book", 1e-4),
        ("format_4/momentum", 1e-4),
        ("format_5/recipe", 1e-3),
        ("format_5/partial_memory", 1e-4),
        ("format_6/recipe", 1e-3),
        ("format_7/recipe", 1e-3),
    ],
)
def test_released_run_evaluates_and_resumes(run_cli, name, tolerance):
    """Load runs written by earlier releases. Never regenerate them to make this test pass."""
    run_path = Path(__file__).parent / name
    shutil.copytree(run_path, "run")
    shutil.copy(Path(__file__).parent / "format_3/book.txt", ".")
    recorded = json.loads((run_path.parent / "expected.json").read_text())[run_path.name]
    expected = CONTIGUOUS_PERPLEXITIES.get(name, recorded)
    result = json.loads(run_cli("eval --ckpt run --json").out)
    assert result["perplexity"] == pytest.approx(expected["best"], rel=1e-5)
    uncached_perplexity = recorded.get("without the cache", recorded["best"])
    assert f"perplexity {uncached_perplexity:.2f} " in run_cli("resume --restart-dir run").out
    run_cli("resume --restart-dir run train.max_step=16")
    resumed_perplexity = read_metrics("run", "test")[-1]["perplexity"]
    assert resumed_perplexity == pytest.approx(expected["step 16"], rel=tolerance)


@pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")
def test_format_1_run_keeps_precision_and_accepts_ineffective_key(run_cli):
    shutil.copytree(FORMAT_1 / "transformer", "run")
    config_path, contents = Path("run/config.yaml"), torch.load("run/last.pt")
    config_path.write_text(
        config_path.read_text().replace("proj_init_std: 0.01", "proj_init_std: 0.1")
    )
    contents["config"]["model.proj_init_std"] = 0.1
    torch.save(contents, "run/last.pt")
    run_cli("eval --ckpt run/last.pt")
    assert "train.precision" not in run_cli("resume --restart-dir run train.max_step=13").err
    assert "precision: fp32" in config_path.read_text()


@pytest.mark.usefixtures("plotting_disabled")
def test_train_command_continues_run_with_legacy_defaults(
    run_cli, tiny_corpus, after_step_callbacks
):
    """Continue a run of an earlier release, which defaulted to data.min_freq=1 and no prompt."""
    after_step_callbacks[3] = send_sigint
    run_cli("train --config tiny.yaml --work-dir run data.min_freq=1", expected_status=130)
    output = run_cli("train --config tiny.yaml --work-dir run train.prompt=w5")
    assert "Resuming after step 3" in output.err


@pytest.mark.usefixtures("tiny_corpus")
def test_eval_of_old_checkpoint_warns_that_overlap_is_unchecked(run_cli):
    command = ["eval", "--ckpt", str(FORMAT_2 / "fp16"), "data.source=corpus/train.txt"]
    assert "Warning: cannot check whether" in run_cli(command).err


class CodeExecutionProbe:
    """Creates the file `executed` if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("executed"),)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"weight": torch.ones(1)}, "not an lmtrain checkpoint"),
        (torch.ones(1), "not an lmtrain checkpoint"),
        (CodeExecutionProbe(), "not an lmtrain checkpoint"),
        ({"format": "lmtrain", "format_version": 99}, "Upgrade lmtrain"),
    ],
)
def test_load_rejects_foreign_file_by_name(run_cli, contents, message):
    torch.save(contents, "model.pt")
    error = run_cli("eval --ckpt model.pt", expected_status=2).err
    assert "model.pt" in error
    assert message in error
    assert not Path("executed").exists()


def test_load_rejects_truncated_or_missing_file_by_name(run_cli):
    assert "model.pt: No such file" in run_cli("eval --ckpt model.pt", expected_status=2).err
    Path("model.pt").write_bytes((FORMAT_1 / "transformer/best.pt").read_bytes()[:5000])
    assert "model.pt is corrupt" in run_cli("eval --ckpt model.pt", expected_status=2).err


@pytest.mark.parametrize("run_path", [FORMAT_1 / "transformer_xl", FORMAT_2 / "fp16"])
def test_load_detects_bit_flips_and_truncation(run_path):
    rng, original_bytes = random.Random(0), (run_path / "last.pt").read_bytes()
    expected, error_messages = Checkpoint.load(run_path / "last.pt"), []
    for trial in range(200):
        corrupted, index = bytearray(original_bytes), rng.randrange(len(original_bytes))
        corrupted[index] ^= 1 << rng.randrange(8)
        Path("model.pt").write_bytes(corrupted if trial % 10 else original_bytes[:index])
        try:
            actual = Checkpoint.load(Path("model.pt"))
        except InputError as error:
            error_messages.append(str(error))
        else:  # the bit was in the archive's padding
            assert_identical(actual.weights, expected.weights)
            assert_identical(actual.training["optimizer"], expected.training["optimizer"])
            assert actual.config == expected.config
    assert len(error_messages) > 120
    assert all(message.startswith("model.pt ") for message in error_messages)


@pytest.mark.usefixtures("tiny_corpus")
@pytest.mark.parametrize(
    ("modify", "fails_without_checksums"),
    [
        (lambda contents: contents["weights"]["head.gate_bias"].add_(1e-3), False),
        (lambda contents: contents["vocabulary"].reverse(), False),
        (lambda contents: contents["training"]["progress"].update(best_step=3), False),
        (lambda contents: contents["config"].update({"model.n_layer": 3}), True),
        (lambda contents: contents["config"].update({"model.color": "red"}), True),
        (lambda contents: contents["weights"].popitem(), True),
        (lambda contents: contents["vocabulary"].append("more"), True),
        (lambda contents: contents.pop("weights"), True),
        (lambda contents: contents.update(format_version="2"), True),
        (lambda contents: contents.update(format_version=0), True),
    ],
)
def test_load_rejects_modified_checkpoint_by_name(run_cli, modify, fails_without_checksums):
    contents = torch.load(FORMAT_2 / "fp16/last.pt")
    modify(contents)
    torch.save(contents, "model.pt")
    assert "lmtrain: model.pt " in run_cli("eval --ckpt model.pt", expected_status=2).err
    del contents["checksums"]
    torch.save(contents, "model.pt")
    error = run_cli("eval --ckpt model.pt", expected_status=2 if fails_without_checksums else 0).err
    assert ("lmtrain: model.pt " in error) == fails_without_checksums


@pytest.mark.skipif(sys.platform != "linux", reason="resolves file descriptors through /proc")
@pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")
def test_save_syncs_metrics_then_each_file_then_directory(run_cli, monkeypatch):
    synced_names = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced_names.append(Path(f"/proc/self/fd/{fd}").readlink().name)
    )
    run_cli("train --config tiny.yaml --work-dir run train.max_step=1")
    names = [re.sub(r"\.\w+\.partial", "", name) for name in synced_names]
    assert re.fullmatch(r"metrics.jsonl .recurrent-state-\w+.bin run", " ".join(names[-9:-6]))
    assert names[-6:-2] == [".last.pt", "run", ".best.pt", "run"]
    assert names[-2:] == [".best.pt", "run"]  # again, with the tuned neural cache


def test_failed_atomic_write_keeps_old_file():
    def write_partially():
        with open_atomic(Path("out/file")) as file:
            file.write(b"half")
            raise OSError("disk full")

    with open_atomic(Path("out/file")) as file:
        file.write(b"old")
    with pytest.raises(OSError, match="disk full"):
        write_partially()
    assert [path.read_bytes() for path in Path("out").iterdir()] == [b"old"]
