"""Test CLI startup, argument parsing, the bundled configs and the wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import REPOSITORY_ROOT, read_metrics

BUNDLED_CONFIG_NAMES = sorted(path.name for path in (REPOSITORY_ROOT / "configs").iterdir())


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("command", "expected_status"),
    [
        ("--help", 0),
        ("configs", 0),
        ("prepare --config demo.yaml", 0),
        ("train --config demo.yaml model.n_layers=2", 2),
        ("train --config demo.yaml train.devices=99", 2),
        ("train --config missing.yaml", 2),
        ("train --config demo.yaml --lr 3", 2),
        ("resume --restart-dir run train.max_steps=2", 2),
        ("resume --restart-dir run train.max_step=x", 2),
        ("eval --ckpt run eval.batchsize=2", 2),
        ("eval --ckpt run eval.batch_size=0", 2),
    ],
)
def test_commands_that_need_no_model_do_not_import_torch(command, expected_status):
    process = run_python("-X", "importtime", "-m", "lmtrain", *command.split())
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == expected_status
    assert "lmtrain.cli" in imported_modules
    assert "torch" not in imported_modules
    assert "Traceback" not in process.stderr


def test_configs_lists_all_names_or_prints_named_config(run_cli):
    listed_names = [line.split()[0] for line in run_cli("configs").out.splitlines()]
    assert sorted(listed_names) == BUNDLED_CONFIG_NAMES
    assert run_cli("configs wt2").out == (REPOSITORY_ROOT / "configs/wt2.yaml").read_text()


def test_overrides_before_and_after_flags_are_applied(run_cli, tiny_corpus):
    output = run_cli("prepare data.eos=false --config tiny.yaml data.max_vocab=20 --json")
    assert output.out.startswith('{"vocab_size": 20, "tokens": {"train": 505,')


@pytest.mark.usefixtures("plotting_disabled")
@pytest.mark.parametrize("name", BUNDLED_CONFIG_NAMES)
def test_train_with_bundled_config_completes(run_cli, name):
    words = [f"w{index}" for index in range(16_000)]
    Path("corpus").mkdir()
    for split, tokens in (("train", words), ("valid", words[:50]), ("test", words[-50:])):
        Path(f"corpus/{split}.txt").write_text(" ".join(tokens * 2))
    overrides = "data.source=corpus train.max_step=2"
    # These configs need too large a vocabulary and too much memory to train here at full size.
    # test_models.py builds their full-size models.
    if name.startswith(("wt103", "wt2-gpu")):
        overrides += " model.n_layer=1 model.d_inner=8 model.cutoffs=[9,99,999] train.batch_size=1"
    run_cli(f"train --config {name} --work-dir run {overrides}")
    assert read_metrics("run", "test")[0]["tokens"] in (100, 101)


def test_installed_wheel_trains_demo_outside_repository():
    # `build` creates the wheel from the sdist, so this tests both.
    run_python("-m", "build", "--no-isolation", "--outdir", "dist", REPOSITORY_ROOT, check=True)
    (wheel,) = Path("dist").glob("*.whl")
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target=site", wheel, check=True
    )
    env = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    module_path = run_python("-c", "import lmtrain; print(lmtrain.__file__)", env=env).stdout
    assert module_path.startswith(env["PYTHONPATH"])
    process = run_python(
        "site/bin/lmtrain", "train", "--config", "demo.yaml", "train.max_step=3", env=env
    )
    assert process.stdout.startswith("test perplexity"), process.stderr
    assert "Warning" not in process.stderr
