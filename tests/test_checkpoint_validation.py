"""Test that a modified checkpoint gives exit status 2 or the unmodified result."""

import math
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import RECIPE_OVERRIDES, read_metrics, send_sigint

from lmtrain.checkpoint.checksums import compute_checksum
from lmtrain.cli import main
from lmtrain.errors import InputError
from lmtrain.runs.checkpoint import Checkpoint

FORMAT_6_RUN = Path(__file__).parent / "format_6/recipe"
DELETED = object()
INVALID_VALUES = [DELETED, "?", -7, math.nan, {"?": 1}, [[]], torch.full((2, 1, 3, 1), 0.5)]
CASE_COUNT = 15
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def list_key_paths(value, prefix=()):
    """List the path of every dictionary key, and of each list's first item."""
    if isinstance(value, list):
        value = dict(enumerate(value[:1]))
    items = value.items() if isinstance(value, dict) else ()
    return [
        path
        for key, item in items
        for path in ((*prefix, key), *list_key_paths(item, (*prefix, key)))
    ]


def save_modified(source, destination, key_path, value, checksums="recomputed"):
    contents = parent = torch.load(source)
    for key in key_path[:-1]:
        parent = parent[key]
    if value is DELETED:
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = value
    if checksums != "stale" and key_path[0] != "checksums":
        keys = contents.pop("checksums").keys() & contents.keys()
        if checksums == "recomputed":
            contents["checksums"] = {key: compute_checksum(contents[key]) for key in keys}
    torch.save(contents, destination)


@pytest.mark.parametrize("is_old_format", [False, True])
def test_any_modified_key_gives_error_or_unmodified_result(
    run_cli, capsys, after_step_callbacks, is_old_format
):
    if is_old_format:
        shutil.copytree(FORMAT_6_RUN, "original")
    else:
        after_step_callbacks[3] = send_sigint
        overrides = f"{RECIPE_OVERRIDES} train.precision=fp16 train.eval_interval=2"
        run_cli(f"train --config tiny.yaml --work-dir original {overrides}", expected_status=130)
    Path("lines.txt").write_text("w1 w2 w3\n")

    def run_commands(modify_checkpoint):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("original", "run")
        modify_checkpoint()
        for command in (
            "eval --ckpt run/last.pt --json",
            "score --ckpt run/last.pt --json lines.txt",
            "resume --restart-dir run train.max_step=4",
        ):
            status, output = main(command.split()), capsys.readouterr()
            yield status, output, [record["loss"] for record in read_metrics("run")]

    expected_results = list(run_commands(lambda: None))
    assert [status for status, _, _ in expected_results] == [0, 0, 0]
    rng, paths_by_entry = random.Random(0), {}
    for path in list_key_paths(torch.load("original/last.pt")):
        paths_by_entry.setdefault(path[: 1 + (path[0] == "training")], []).append(path)
    # Without `training`, resuming is documented to start a new optimizer state.
    del paths_by_entry["training",]
    for _ in range(CASE_COUNT):
        path = rng.choice(rng.choice(list(paths_by_entry.values())))
        checksums = rng.choice(["stale", "deleted", "recomputed"])
        # Only a checksum can distinguish one valid value from another.
        value = rng.choice(INVALID_VALUES + [None, 3, 0.5] * (checksums == "stale"))
        is_undetectable = (path, value) == (("vocabulary", 0), "?") or (
            is_old_format and path[1:2] == ("optimizer",) and value is DELETED
        )
        case = path, value, "stale" if is_undetectable else checksums
        results = run_commands(lambda c=case: save_modified("run/last.pt", "run/last.pt", *c))
        for (status, output, losses), expected in zip(results, expected_results, strict=True):
            if status == 2:
                assert "run/last.pt" in output.err, case
            else:
                assert (status, output.out, losses) == (0, expected[1].out, expected[2]), case


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        (("config", "model.n_layer"), 10_000_000, "model.n_layer is 10000000"),
        (("config", "model.d_inner"), 10**12, "for body.layers.0.expand.weight, got (8, 8)"),
        (("config", "model.d_model"), 10**30, "dimensions overflow"),
        (("config", "model.pre_lnorm"), DELETED, "config key model.pre_lnorm is missing"),
        (("weights", "head.gate_bias"), torch.tensor([0, math.nan]), "head.gate_bias has a value"),
        (("weights", "head.gate_bias"), torch.ones(1).expand(100), "head.gate_bias is not a dense"),
        (("weights", "head.tables.0"), torch.ones(5, 8), "head.tables.0 is tied to"),
        (("fingerprints", "valid"), DELETED, "fingerprints.valid is missing"),
        (("cache",), {"sharpness": 13.0}, "cache.weight is missing"),
        (("cache",), {"sharpness": 13.0, "weight": 2.0}, "cache.weight is invalid"),
        (("format_version",), 2, "from a later format"),
    ],
)
def test_load_error_names_tensor_or_key(run_cli, key_path, value, message):
    save_modified(FORMAT_6_RUN / "best.pt", "model.pt", key_path, value)
    assert message in run_cli("predict --ckpt model.pt w1", expected_status=2).err


def test_load_rejects_checkpoint_without_any_one_key(run_cli):
    run_cli(f"train --config tiny.yaml --work-dir run {RECIPE_OVERRIDES} model.n_layer=1")
    paths = list_key_paths(torch.load("run/last.pt"))
    accepted_paths = []
    for path in paths:
        if isinstance(path[-1], str) and path[0] != "checksums":
            save_modified("run/last.pt", "model.pt", path, DELETED)
            with suppress(InputError):
                Checkpoint.load(Path("model.pt"))
                accepted_paths.append(path)
    assert accepted_paths == [("training",)]


def test_resume_rejects_batch_index_beyond_epoch(run_cli):
    shutil.copytree(FORMAT_6_RUN, "run")
    save_modified("run/last.pt", "run/last.pt", ("training", "batches", "served"), 11)
    assert "training.batches.served" in run_cli("resume --restart-dir run", 2).err


def test_shape_check_does_not_import_compiler():
    paths = [str(FORMAT_6_RUN), str(FORMAT_6_RUN.parents[1] / "format_1/transformer")]
    code = (
        "import pathlib, sys; from lmtrain.runs.checkpoint import Checkpoint\n"
        f"for path in {paths}: Checkpoint.load(pathlib.Path(path))\n"
        "print({'torch._dynamo', 'sympy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
