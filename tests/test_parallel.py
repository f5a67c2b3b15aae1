"""Gradient accumulation, and real worker processes on this machine."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
from helpers import assert_runs_close, assert_runs_identical, read_metrics, write_corpus

from lmtrain.distributed.context import DistributedContext, launch_workers
from lmtrain.distributed.processes import (
    RankInfo,
    StopSignalHandler,
    apply_torchrun_devices,
    run_processes,
)
from lmtrain.distributed.rendezvous import negotiate_prefix
from lmtrain.errors import InputError, LmtrainError

TRAIN = "train --config tiny.yaml --work-dir"
# SGD, since Adam would hide a wrongly scaled gradient, and amplify rounding errors.
DETERMINISTIC = "model.dropout=0 optimizer.kind=sgd optimizer.lr=0.5 train.clip=0 model.ext_len=2"
SAMPLED = f"{DETERMINISTIC} model.sample_softmax=3 train.varlen=true"
UNLIMITED_TWO_WORKERS = "train.max_step=1e9 train.devices=2"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@pytest.fixture
def corpus_with_common_words_first(tiny_corpus):
    """Make the first half of the batch columns contain no rare word."""
    path = tiny_corpus / "train.txt"
    path.write_text("w1 w2 w1 w2 w2\n" * 111 + path.read_text())


@pytest.fixture
def start_process():
    """Provide a function that starts `python -m ...` in a new process group, killed at teardown."""
    processes = []

    def start(command, **kwargs):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        arguments = [sys.executable, "-m", *command.split()]
        processes.append(subprocess.Popen(arguments, start_new_session=True, **pipes, **kwargs))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            # torchrun starts each worker in a session of its own.
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
        if os.name == "posix":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def list_live_processes(parent):
    """Return the command line of each live process in the group of `parent`, by pid."""
    command_lines = {}
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, group = (directory / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(group) == parent.pid and state != "Z":
                command_lines[int(directory.name)] = (directory / "cmdline").read_text()
    return command_lines


@pytest.mark.usefixtures("corpus_with_common_words_first")
@pytest.mark.parametrize(
    ("overrides", "partition"),
    [
        (DETERMINISTIC, "train.batch_chunk=3"),
        (SAMPLED, "train.batch_chunk=8"),
        (DETERMINISTIC, "train.devices=2"),
        (SAMPLED, "train.devices=2 train.gpu0_bsz=1 train.batch_chunk=2"),
        (f"{SAMPLED} model.tied=false eval.batch_size=2", "train.devices=3 train.gpu0_bsz=0"),
    ],
    ids=["chunks", "sampled-chunks", "two", "sampled-uneven", "sampled-idle-first"],
)
def test_batch_partition_matches_single_process_run(run_cli, overrides, partition):
    run_cli(f"{TRAIN} reference {overrides}")
    run_cli(f"{TRAIN} run {overrides} {partition}")
    assert_runs_close("run", "reference")
    assert Path("run/train.log").read_text().count("is training on") == 1


def test_sparse_gradients_without_rare_words_match_single_process(run_cli, tiny_corpus):
    (tiny_corpus / "train.txt").write_text("w1 w2 w1 w2 w2\n" * 111 + "w3 w4 w5 w6 w7\n" * 2)
    for split in ("valid", "test"):
        (tiny_corpus / f"{split}.txt").write_text("w1 w2 w3 w4 w5\n" * 9)
    overrides = f"{SAMPLED} model.tied=false model.cutoffs=[3]"
    run_cli(f"{TRAIN} reference {overrides}")
    run_cli(f"{TRAIN} run {overrides} train.devices=2")
    assert_runs_close("run", "reference")


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_one_gpu(run_cli):
    overrides = f"{SAMPLED} train.device=cuda train.precision=fp32"
    run_cli(f"{TRAIN} reference {overrides}")
    run_cli(f"{TRAIN} run {overrides} train.devices=2 train.gpu0_bsz=3")
    assert_runs_close("run", "reference", tolerance=1e-4)


def test_device_count_can_change_on_resume_and_eval(run_cli):
    overrides = f"{SAMPLED} scheduler.kind=constant train.max_step=4"
    run_cli(f"{TRAIN} reference {overrides}")
    run_cli(f"{TRAIN} run {overrides} train.batch_chunk=3")
    for max_step, partition in ((8, "train.devices=2 train.gpu0_bsz=0"), (12, "train.devices=1")):
        run_cli(f"resume --restart-dir reference train.max_step={max_step}")
        run_cli(f"resume --restart-dir run train.max_step={max_step} {partition}")
    assert_runs_close("run", "reference", tolerance=1e-4)  # rounding grows over the 12 steps
    expected, actual = (
        json.loads(run_cli(f"eval --ckpt run --json train.devices={count}").out) for count in (1, 2)
    )
    assert (actual["loss"], actual["tokens"]) == pytest.approx((expected["loss"], 138), rel=1e-6)


def test_two_workers_print_output_once(start_process):
    stdout, stderr = start_process(f"lmtrain {TRAIN} run train.devices=2").communicate()
    assert (stdout.count("\n"), stderr.count("ms/batch")) == (1, 3)
    assert stderr.endswith(Path("run/train.log").read_text().splitlines()[-2] + "\n")


def test_workers_have_distinct_rng_states_and_shared_time_limit(run_cli):
    run_cli(f"{TRAIN} run train.devices=2 train.max_minutes=0.01 train.checkpoint_minutes=1e-3")
    rank_0_state, rank_1_state = torch.load("run/last.pt")["training"]["random"]
    assert not torch.equal(rank_0_state["cpu"], rank_1_state["cpu"])
    record = read_metrics("run", "test")[0]
    assert record["seconds"] + record["overhead_seconds"] >= 0.6


def test_worker_input_error_is_reported(run_cli):
    output = run_cli(f"{TRAIN} run train.devices=2 model.cutoffs=[5,99]", expected_status=2)
    assert output.err.startswith("lmtrain: model.cutoffs")
    assert not Path("run").exists()


@pytest.mark.skipif(os.name != "posix", reason="sends signals to another process")
def test_interrupted_workers_save_and_resume_exactly(run_cli, start_process):
    overrides = (
        "train.devices=2 train.max_step=60 train.eval_interval=30 train.varlen=true "
        "model.sample_softmax=3 train.precision=fp16"
    )
    run_cli(f"{TRAIN} reference {overrides}")
    command = f"lmtrain {TRAIN} run {overrides}"
    # Ctrl-C signals the process group; a job scheduler may send SIGTERM to the parent only.
    for send_signal, signal_number in ((os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)):
        process = start_process(command)
        assert any("ms/batch" in line for line in process.stderr)
        send_signal(process.pid, signal_number)
        error = process.stderr.read()
        assert process.wait() == 128 + signal_number
        assert error.count("stopped and saved") == 1
        assert "Traceback" not in error
        command = "lmtrain resume --restart-dir run"
    run_cli("resume --restart-dir run")
    assert_runs_identical("run", "reference")


@requires_linux
@pytest.mark.parametrize("target", [1, "parent"])
def test_killed_process_leaves_no_orphans(start_process, target):
    process = start_process(f"lmtrain {TRAIN} run {UNLIMITED_TWO_WORKERS}")
    wait_until(Path("run/last.pt").exists)
    worker_pids = sorted(
        pid for pid, line in list_live_processes(process).items() if "spawn_main" in line
    )
    assert len(worker_pids) == 2
    os.kill(process.pid if target == "parent" else worker_pids[target], signal.SIGKILL)
    _, error = process.communicate(timeout=60)
    wait_until(lambda: not list_live_processes(process))
    if target != "parent":
        assert process.returncode == 1
        assert error.splitlines()[-1].startswith(
            f"lmtrain: worker {target} was terminated by signal 9"
        )
        assert "Traceback" not in error


def fail_or_hang(rank):
    if rank == 1:
        raise ZeroDivisionError("injected")
    time.sleep(600)


def test_worker_exception_terminates_blocked_worker():
    with pytest.raises(LmtrainError, match=r"(?s)worker 1 failed.*ZeroDivisionError: injected"):
        run_processes(fail_or_hang, 2)


def wait_for_stop_signal(rank):
    with StopSignalHandler() as handler:
        Path(f"ready{rank}").touch()
        wait_until(lambda: handler.signal_number)
        return handler.signal_number


def test_stop_signal_reaches_workers_without_os_kill(monkeypatch):
    """On Windows, os.kill terminates its target, whatever the signal."""

    def raise_signal_when_ready():
        wait_until(lambda: Path("ready0").exists() and Path("ready1").exists())
        signal.raise_signal(signal.SIGTERM)

    if os.name == "posix":
        original_kill = os.kill
        monkeypatch.setattr(os, "kill", lambda pid, _: original_kill(pid, signal.SIGKILL))
    threading.Thread(target=raise_signal_when_ready).start()
    assert run_processes(wait_for_stop_signal, 2) == signal.SIGTERM


def get_thread_counts(distributed):
    return distributed.all_gather_objects(torch.get_num_threads())


def test_workers_share_parent_thread_count(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert launch_workers(get_thread_counts, 2) == [2, 2]


def exceed_default_timeout(distributed):
    distributed.all_gather_objects(None)
    torch.distributed.group.WORLD.set_timeout(timedelta(seconds=2))
    distributed.run_on_all_ranks(lambda: time.sleep(3 * distributed.rank))
    return "completed"


def test_idle_worker_outlasts_default_collective_timeout():
    assert launch_workers(exceed_default_timeout, 2) == "completed"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def loopback_interface(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("torchrun is tested on Linux only")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.usefixtures("loopback_interface")
def test_torchrun_restart_after_killed_worker_resumes(start_process):
    """Use two nodes, since torchrun may count the restart only on the killed worker's node."""
    torchrun = (
        "torch.distributed.run --max-restarts 1 --nnodes 2 --local-addr 127.0.0.1 "
        f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{find_free_port()}"
    )
    command = f"{torchrun} -m lmtrain {TRAIN} run train.max_step=60 train.eval_interval=10"
    nodes = [start_process(command) for _ in range(2)]
    wait_until(Path("run/last.pt").exists)
    psutil.Process(nodes[-1].pid).children()[-1].kill()
    outputs = [node.communicate(timeout=60) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert Path("run/train.log").read_text().count("Resuming after step") == 1
    assert [record["step"] for record in read_metrics("run", "train")] == list(range(4, 61, 4))


@pytest.fixture
def run_on_two_nodes(start_process, loopback_interface):
    """Provide a function that runs a command under torchrun in the directories node0 and node1."""
    for node in ("node0", "node1"):
        shutil.copytree("corpus", f"{node}/corpus")
        shutil.copy("tiny.yaml", node)

    def run_command(command, expected_status=0, node_1_overrides=""):
        port = find_free_port()
        torchrun = f"torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
        nodes = [
            start_process(
                f"{torchrun} --node-rank {rank} -m lmtrain {node_command}", cwd=f"node{rank}"
            )
            for rank, node_command in enumerate([command, f"{command} {node_1_overrides}"])
        ]
        outputs = [node.communicate(timeout=120) for node in nodes]
        assert [node.returncode for node in nodes] == [expected_status] * 2, outputs
        return outputs

    return run_command


def test_two_torchrun_nodes_train_and_resume(run_cli, run_on_two_nodes):
    run_cli(f"{TRAIN} reference {SAMPLED}")
    run_cli("resume --restart-dir reference train.max_step=16")
    (stdout_0, log), (stdout_1, _) = run_on_two_nodes(f"{TRAIN} run {SAMPLED} train.gpu0_bsz=3")
    assert (stdout_0.count("test perplexity"), stdout_1) == (1, "")
    assert "2 workers" in log
    run_on_two_nodes("resume --restart-dir run train.max_step=16")
    assert_runs_close("node0/run", "reference")
    assert not Path("node1/run").exists()


def test_torchrun_rejects_nodes_with_different_corpora(run_on_two_nodes):
    shutil.rmtree("node1/corpus")
    write_corpus(Path("node1/corpus"), seed=1)
    for _, error in run_on_two_nodes(f"{TRAIN} run", expected_status=1):
        assert "lmtrain: the text in data.source differs between ranks 0 and 1" in error


@pytest.mark.parametrize(
    ("command", "node_1_overrides", "message"),
    [
        (f"{TRAIN} run", "model.n_layers=1", "unknown key model.n_layers"),
        ("resume --restart-dir run", "optimizer.lr=1", "different overrides"),
    ],
)
def test_input_error_on_one_node_terminates_both(
    run_on_two_nodes, command, node_1_overrides, message
):
    for _, error in run_on_two_nodes(command, expected_status=1, node_1_overrides=node_1_overrides):
        assert message in error


def test_prefix_is_new_and_shared_despite_stale_keys():
    store, ranks, prefixes = torch.distributed.FileStore("store", 3), range(3), set()
    store.set("lmtrain/request/1", "killed before the reply")
    for _ in range(3):
        with ThreadPoolExecutor(3) as pool:
            (prefix,) = set(
                pool.map(lambda rank: negotiate_prefix(store, RankInfo(rank, 3)), ranks)
            )
        prefixes.add(prefix)
    assert len(prefixes) == 3
    store.set_timeout(timedelta(milliseconds=50))
    with pytest.raises(RuntimeError, match="not every worker joined"):
        negotiate_prefix(store, RankInfo(0, 3))


@requires_linux
def test_connection_error_names_gloo_interface_variable(run_cli, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    error = run_cli(f"{TRAIN} run train.devices=2", expected_status=1).err
    assert "set GLOO_SOCKET_IFNAME (currently missing0)" in error
    assert "Traceback" not in error


@pytest.mark.parametrize(("has_nccl", "expected_backend"), [(True, "nccl"), (False, None)])
def test_gpu_workers_use_nccl_if_available(monkeypatch, has_nccl, expected_backend):
    distributed = DistributedContext()
    distributed.is_single_process = False
    monkeypatch.setattr(distributed, "all_gather_objects", lambda value, *_: [value] * 2)
    monkeypatch.setattr(
        "lmtrain.distributed.context.select_device", lambda *_: torch.device("cuda")
    )
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "new_group", lambda backend: {"backend": backend})
    distributed.initialize_device("cuda")
    assert distributed.device_group == {"backend": expected_backend}


def test_ranks_with_different_device_types_are_rejected(monkeypatch):
    distributed = DistributedContext()
    monkeypatch.setattr(
        distributed, "all_gather_objects", lambda value, *_: [value, value and "cuda"]
    )
    with pytest.raises(InputError, match="one device type on all ranks, got cpu, cuda"):
        distributed.initialize_device("cpu")


def test_torchrun_sets_device_count(monkeypatch):
    environment = {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 4}
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    assert apply_torchrun_devices(["seed=1"]) == ["seed=1"]
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert apply_torchrun_devices(["train.devices=4", "seed=1"]) == ["seed=1", "train.devices=8"]
    with pytest.raises(InputError, match="torchrun started 8"):
        apply_torchrun_devices(["train.devices=3"])
