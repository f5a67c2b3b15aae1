"""Measure the time that a run spends saving checkpoints, and its peak memory, new and resumed.

Example: benchmark_checkpoints.py --config wt2.yaml. This trains the config twice.
"""

import argparse
import multiprocessing
import resource
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from lmtrain import cli


class RunMeasurement(NamedTuple):
    seconds: float
    save_durations: list[float]
    peak_megabytes: float


def measure_run(arguments: list[str], should_stop_halfway: bool) -> RunMeasurement:
    """Run the lmtrain command line `arguments` in this process, timing each checkpoint save."""
    from lmtrain.training.trainer import Trainer

    save_durations = []
    original_save_checkpoints, original_run_step = Trainer.save_checkpoints, Trainer._run_step

    def save_checkpoints(trainer: Trainer) -> None:
        save_start_time = time.perf_counter()
        original_save_checkpoints(trainer)
        save_durations.append(time.perf_counter() - save_start_time)

    def run_step(trainer: Trainer) -> float:
        state = trainer.state
        if should_stop_halfway and state.limits.compute_completed_fraction(state.progress) >= 0.5:
            signal.raise_signal(signal.SIGTERM)
        return original_run_step(trainer)

    Trainer.save_checkpoints, Trainer._run_step = save_checkpoints, run_step
    sys.stdout = sys.stderr
    start_time = time.perf_counter()
    if cli.main(arguments) not in (0, 128 + signal.SIGTERM):
        sys.exit(1)
    seconds = time.perf_counter() - start_time
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, otherwise kB
    peak_megabytes = max_rss / (1e6 if sys.platform == "darwin" else 1e3)
    return RunMeasurement(seconds, save_durations, peak_megabytes)


def measure_in_subprocess(
    arguments: list[str], should_stop_halfway: bool = False
) -> RunMeasurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_run, arguments, should_stop_halfway).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", required=True)
    args = parser.parse_args()

    train_arguments = ["train", "--config", args.config, *args.overrides, "--work-dir"]
    # In the working directory, since the system's temporary directory may be a RAM disk.
    with tempfile.TemporaryDirectory(dir=".") as directory:
        new_run = measure_in_subprocess([*train_arguments, f"{directory}/new"])
        measure_in_subprocess([*train_arguments, f"{directory}/stopped"], should_stop_halfway=True)
        resumed_run = measure_in_subprocess(["resume", "--restart-dir", f"{directory}/stopped"])
        checkpoint_megabytes = Path(directory, "new/last.pt").stat().st_size / 1e6
    save_seconds = sum(new_run.save_durations)
    print(f"last.pt: {checkpoint_megabytes:,.0f} MB")
    print(
        f"saves: {len(new_run.save_durations)}, taking {save_seconds:.2f} s of "
        f"{new_run.seconds:.0f} s ({save_seconds / new_run.seconds:.2%})"
    )
    print(
        f"peak memory: {new_run.peak_megabytes:,.0f} MB in a new run, "
        f"{resumed_run.peak_megabytes:,.0f} MB in a run resumed halfway"
    )


if __name__ == "__main__":
    main()
