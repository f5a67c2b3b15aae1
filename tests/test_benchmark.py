"""Tests of scripts/benchmark.py. None of them asserts a speed."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import portalocker
import pytest
import torch
from helpers import REPOSITORY_ROOT

from lmtrain.config.resolution import load_config
from lmtrain.data.corpus import load_corpus
from lmtrain.training.executor import StepExecutor
from lmtrain.training.trainer import Trainer

BENCHMARK_COMMAND = [sys.executable, REPOSITORY_ROOT / "scripts/benchmark.py"]
LOCK_PATH = Path("timing.lock")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


@pytest.fixture
def bench(monkeypatch):
    """The `bench` package, with its submodules imported."""
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "scripts")
    for name in ("lmtrain_tasks", "peer_tasks", "roofline", "runner", "table"):
        import_module(f"bench.{name}")
    return import_module("bench")


@pytest.fixture
def build_tiny_job(bench, tiny_corpus):
    def build_job(workload, **options):
        return bench.workloads.build_job(workload.split(), Path(), "tiny.yaml", **options)

    return build_job


def parse_table_row(table):
    columns, _, cells = (line.split("|")[1:-1] for line in table.splitlines())
    return dict(zip(map(str.strip, columns), map(str.strip, cells), strict=True))


def is_lock_held():
    with LOCK_PATH.open("a") as file:
        try:
            portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.LockException:
            return True
    return False


def record_lock_state(monkeypatch, owner, method_name):
    """Return a list that records, for each call of the method, whether the lock was held."""
    states, original_method = [], getattr(owner, method_name)

    def record_and_call(*arguments):
        states.append(is_lock_held())
        return original_method(*arguments)

    monkeypatch.setattr(owner, method_name, record_and_call)
    return states


@pytest.mark.parametrize(
    ("arguments", "expected_label"),
    [
        (["tutorial model.kind=transformer"], "`tutorial model.kind=transformer`"),
        (["wt2-gpu", "--lock", LOCK_PATH], "`wt2-gpu`"),
    ],
)
def test_benchmark_with_eager_peer_prints_throughput_ratio(tiny_corpus, arguments, expected_label):
    options = ["--config", "tiny.yaml", "--steps", "10", "--repeats", "1", "--peers", "eager"]
    output = subprocess.check_output([*BENCHMARK_COMMAND, *arguments, *options], text=True)
    row = parse_table_row(output)
    lmtrain_throughput, peer_throughput = (
        float(row[column].replace(",", "")) for column in ("lmtrain, tokens/s", "peer, eager")
    )
    expected_ratio = lmtrain_throughput / peer_throughput
    assert float(row["ratio"].rstrip("x")) == pytest.approx(expected_ratio, rel=0.02, abs=0.01)
    assert row["workload"] == f"{expected_label} (unlike the peer)"
    assert row["peer, reduce-overhead"] == row["warm-up, s"] == ""


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["invalid"], "got invalid"),
        (["wt2 model.invalid=1"], "model.invalid"),
        (["--repeats", "0"], "--repeats must be at least 1"),
        (["--lock", "missing/timing.lock"], "missing/timing.lock"),
        (["wt2 train.devices=2", "--lock", LOCK_PATH], "--lock requires train.devices=1"),
    ],
)
def test_benchmark_with_invalid_argument_exits_before_measuring(arguments, expected_message):
    command = [*BENCHMARK_COMMAND, "tutorial", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "")
    assert expected_message in process.stderr


def test_count_multiplications_for_tutorial_matches_formula(bench, tiny_corpus):
    config = load_config("wt2-tutorial", ["data.source=corpus"])
    corpus = load_corpus(config.data)
    forward_count = 2 * (6 * 200 * 200 + 200 * 35) + 200 * len(corpus.vocabulary)
    count_multiplications = bench.roofline.count_multiplications_per_token
    assert count_multiplications(config, corpus, is_training=False) == forward_count
    assert count_multiplications(config, corpus, is_training=True) == 3 * forward_count


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", False),
        ("train.max_step=1000000", True),
        ("train.max_step=null train.epochs=100000", True),
        ("train.max_step=1000000 train.compile=false", False),
        ("train.compile=true", True),
    ],
)
def test_resolve_compile_on_cuda_uses_config_limits(bench, build_tiny_job, overrides, expected):
    job = build_tiny_job(f"tutorial {overrides}", step_count=5)
    assert bench.lmtrain_tasks.resolve_compile(job, torch.device("cuda")) is expected


def test_read_training_measurement_skips_warmup_record_and_parses_log(bench):
    records = [
        {"split": "train", "tokens": 100, "tokens_per_second": tokens_per_second}
        for tokens_per_second in (1, 100, 50)
    ]
    Path("metrics.jsonl").write_text("\n".join(map(json.dumps, [*records, {"split": "valid"}])))
    warning = "Compilation failed, so training continues uncompiled. RuntimeError"
    Path("train.log").write_text(f"{warning}\nThe training step is a CUDA graph. That took 12.3 s.")
    expected = bench.timing.Measurement(200, 3.0, warmup_seconds=12.3, warnings=(warning,))
    assert bench.lmtrain_tasks.read_training_measurement(Path()) == expected


def test_format_row_uses_fastest_peer_and_first_warmup_time(bench, build_tiny_job):
    measurement = bench.timing.Measurement
    lmtrain = [measurement(600, 1, warmup_seconds) for warmup_seconds in (40, 10, 10)]
    peers = {"eager": [measurement(100, 1)], "reduce-overhead": [measurement(200, 1)]}
    results = bench.runner.JobResults(lmtrain, peers, [1200], "bf16")
    line = bench.table.format_row(build_tiny_job("xl-small"), results)
    row = parse_table_row(f"{bench.table.HEADER}\n{line}")
    assert (row["ratio"], row["fraction of roofline"], row["warm-up, s"]) == (
        "3.00x",
        "50%",
        "40.0",
    )


def test_lmtrain_training_with_overridden_limits_runs_benchmark_steps(bench, build_tiny_job):
    job = build_tiny_job("tutorial train.compile=false train.max_step=2", step_count=5)
    assert bench.lmtrain_tasks.measure_train(job).token_count == 4 * 8 * 8


def test_lmtrain_training_with_lock_holds_it_only_in_loop(bench, build_tiny_job, monkeypatch):
    preparation_states = record_lock_state(monkeypatch, StepExecutor, "prepare_static_step")
    step_states = record_lock_state(monkeypatch, Trainer, "_run_step")
    test_states = record_lock_state(monkeypatch, Trainer, "_run_test")
    bench.lmtrain_tasks.measure_train(build_tiny_job("tutorial", step_count=5, lock_path=LOCK_PATH))
    assert (preparation_states, step_states, test_states) == ([False], [True] * 5, [False])


def test_peer_training_with_lock_holds_it_after_compilation(bench, build_tiny_job, monkeypatch):
    step_states = record_lock_state(monkeypatch, bench.peer_models.GPT, "forward")
    job = build_tiny_job("wt2-gpu", step_count=30, lock_path=LOCK_PATH)
    measurement = bench.peer_tasks.measure_train(job, "eager")
    assert step_states == [False] * 5 + [True] * 25
    assert measurement.token_count == 24 * 8 * 8
    assert not is_lock_held()
