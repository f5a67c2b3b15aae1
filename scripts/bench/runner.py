"""Run a job's measurements, each in a new process, alternating between lmtrain and the peers."""

import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from bench.timing import Measurement
from bench.workloads import PEER_MODES


class JobResults(NamedTuple):
    lmtrain: list[Measurement]
    peers: dict[str, list[Measurement]]
    rooflines: list[float | None]
    precision: str


def run_job(job, peer_modes, repeat_count):
    """Measure `job` `repeat_count` times. If `peer_modes` is None, use the device's defaults."""
    device_type, precision, roofline = _run_in_subprocess(_set_up_job, job)
    if peer_modes is None:
        peer_modes = PEER_MODES if device_type == "cuda" else ("eager", "compiled")
    peers = {mode: [] for mode in peer_modes if job.runs_model or mode == "eager"}
    results = JobResults([], peers, [roofline], precision)
    for repeat_index in range(repeat_count):
        # A CPU's speed drifts, so its roofline is measured again for each repeat.
        if repeat_index and roofline and device_type == "cpu":
            results.rooflines.append(_run_in_subprocess(_measure_roofline, job))
        _run_repeat(job, results)
    return results


def _run_repeat(job, results):
    """Append one measurement of lmtrain and of each peer to `results`."""
    pool = ThreadPoolExecutor(1 + len(results.peers) if job.lock_path else 1)
    try:
        lmtrain_future = pool.submit(_run_in_subprocess, _measure_task, job, "lmtrain_tasks")
        peer_futures = {
            mode: pool.submit(_run_in_subprocess, _measure_task, job, "peer_tasks", mode)
            for mode in results.peers
        }
        results.lmtrain.append(lmtrain_future.result())
        for warning in results.lmtrain[-1].warnings:
            print(f"{job.label}: {warning}", file=sys.stderr)
        for mode, future in peer_futures.items():
            try:
                results.peers[mode].append(future.result())
            except Exception as error:  # the other measurements remain valid
                print(f"{job.label}: the {mode} peer failed: {error!r:.300}", file=sys.stderr)
                del results.peers[mode]
    finally:
        pool.shutdown(cancel_futures=True)


def _run_in_subprocess(function, job, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call_with_stderr_redirected, function, job, *arguments).result()


def _call_with_stderr_redirected(function, job, *arguments):
    with (job.directory / "stderr.log").open("a") as log_file, redirect_stderr(log_file):
        return function(job, *arguments)


def _set_up_job(job):
    """Create the job's inputs, and return its device type, precision and roofline."""
    from bench.lmtrain_tasks import create_inputs

    create_inputs(job)
    return job.select_device().type, job.select_precision(), _measure_roofline(job)


def _measure_roofline(job):
    from bench.roofline import measure_roofline

    return measure_roofline(job)


def _measure_task(job, module_name, *arguments):
    measure = getattr(import_module(f"bench.{module_name}"), f"measure_{job.task}")
    return measure(job, *arguments)._replace(peak_megabytes=_get_peak_bytes() / 1e6)


def _get_peak_bytes():
    """Return the peak GPU memory if this process used CUDA, and otherwise its peak RSS."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # getrusage would return the parent process's peak if that is higher.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024
