"""Kill a training process at random times, and verify that the run's results do not change.

After each kill, the run is continued by `lmtrain resume` or by the same `lmtrain train` command.
A finished run is compared with an uninterrupted one. Runs repeat until --kills is reached.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from lmtrain.runs.checkpoint import Checkpoint

# These enable the features with random state, and save often so that kills interrupt saves.
DEMO_OVERRIDES = [
    "model.dropout=0.2",
    "model.dropatt=0.1",
    "train.varlen=true",
    "train.max_step=200",
    "train.log_interval=7",
    "train.eval_interval=30",
    "train.checkpoint_minutes=0.002",
]
# The maximum delay before a kill, as a fraction of the uninterrupted run's training time.
MAX_DELAY_FRACTION = 0.15
STARTUP, TRAINING, SAVE = "during startup", "during training", "near a checkpoint save"
KILL_PHASES = (STARTUP, TRAINING, TRAINING, SAVE)


def launch_lmtrain(arguments: list[str]) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "lmtrain", *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_training(process: subprocess.Popen[str]) -> str:
    """Block until `process` starts training, and return its standard error up to that point."""
    stderr = ""
    for line in process.stderr:
        stderr += line
        if "is training on" in line:
            break
    return stderr


def has_partial_checkpoint(run_directory: Path) -> bool:
    return any(run_directory.glob(".*.pt.*.partial"))


def read_saved_step(run_directory: Path) -> int:
    """Return the latest saved step. Raise if any checkpoint in `run_directory` is corrupt."""
    return max((Checkpoint.load(path).step for path in run_directory.glob("*.pt")), default=0)


def read_metrics_without_timings(run_directory: Path) -> list[dict]:
    """Parse metrics.jsonl directly, since lmtrain's reader would skip a truncated line."""
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": 0, "tokens_per_second": 0} for line in lines]


def assert_runs_identical(run_directory: Path, reference_directory: Path) -> None:
    directories = run_directory, reference_directory
    for name in ("last.pt", "best.pt"):
        actual, expected = (Checkpoint.load(directory / name).weights for directory in directories)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    actual_metrics, expected_metrics = map(read_metrics_without_timings, directories)
    if actual_metrics != expected_metrics:
        sys.exit(f"metrics.jsonl of {run_directory.name} differs from the uninterrupted run's")
    if has_partial_checkpoint(run_directory):
        sys.exit(f"{run_directory.name} finished, but still contains a partial checkpoint file")


class KillTester:
    def __init__(self, train_arguments: list[str], reference_directory: Path, seed: int) -> None:
        """Train the uninterrupted run in `reference_directory`, and time its phases."""
        self.train_arguments, self.reference_directory = train_arguments, reference_directory
        self.rng = random.Random(seed)
        self.kill_counts: Counter[str] = Counter()
        start_time = time.monotonic()
        process = launch_lmtrain([*train_arguments, "--work-dir", str(reference_directory)])
        stderr = wait_for_training(process)
        self.startup_seconds = time.monotonic() - start_time
        stderr += process.communicate()[1]
        if process.returncode:
            sys.exit(stderr)
        self.training_seconds = time.monotonic() - start_time - self.startup_seconds

    def run_to_completion(self, run_directory: Path, max_kill_count: int) -> None:
        """Kill and restart one run until it finishes, then compare it with the reference run."""
        previous_step = 0
        while self.run_attempt(run_directory, self.kill_counts.total() < max_kill_count):
            step = read_saved_step(run_directory)
            if step < previous_step:
                sys.exit(f"the saved step decreased from {previous_step} to {step} after a kill")
            previous_step = step
        assert_runs_identical(run_directory, self.reference_directory)

    def run_attempt(self, run_directory: Path, should_kill: bool) -> bool:
        """Start or resume the run. Return True if it was killed, and False if it finished."""
        if (run_directory / "config.yaml").exists() and self.rng.random() < 0.5:
            process = launch_lmtrain(["resume", "--restart-dir", str(run_directory)])
        else:
            process = launch_lmtrain([*self.train_arguments, "--work-dir", str(run_directory)])
        stderr, phase, was_killed = "", self.rng.choice(KILL_PHASES), False
        if should_kill:
            if phase == STARTUP:
                time.sleep(self.rng.uniform(0.5, 1) * self.startup_seconds)
            else:
                stderr = wait_for_training(process)
                time.sleep(self.rng.uniform(0, MAX_DELAY_FRACTION) * self.training_seconds)
            if phase == SAVE:
                while process.poll() is None and not has_partial_checkpoint(run_directory):
                    time.sleep(0.0005)
            was_killed = process.poll() is None
            process.kill()
        stderr += process.communicate()[1]
        if was_killed:
            was_writing = phase != STARTUP and has_partial_checkpoint(run_directory)
            self.kill_counts["during a checkpoint write" if was_writing else phase] += 1
        elif process.returncode:
            sys.exit(stderr)
        return was_killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", help="default: a short run of demo.yaml, with frequent saves")
    parser.add_argument("--kills", type=int, default=100, help="total number of kills")
    parser.add_argument("--seed", type=int, default=0, help="random seed for the kill times")
    args = parser.parse_args()

    config_arguments = [args.config] if args.config else ["demo.yaml", *DEMO_OVERRIDES]
    train_arguments = ["train", "--config", *config_arguments, *args.overrides]
    with tempfile.TemporaryDirectory() as directory:
        tester = KillTester(train_arguments, Path(directory, "reference"), args.seed)
        run_count = 0
        while tester.kill_counts.total() < args.kills:
            run_count += 1
            tester.run_to_completion(Path(directory, f"run-{run_count}"), args.kills)
    print(f"kills: {tester.kill_counts.total()}")
    for phase, count in tester.kill_counts.most_common():
        print(f"  {phase}: {count}")
    print(f"runs with the same weights and metrics as the uninterrupted run: {run_count}")


if __name__ == "__main__":
    main()
