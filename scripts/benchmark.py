"""Measure lmtrain and its peers on the same workloads, each in a separate process.

Example: benchmark.py tutorial xl-small "xl-small model.d_model=250" --repeats 5
Requires Linux. The Transformer-XL peer requires the `benchmark` extra.
"""

import argparse
import shlex
import sys
import tempfile
import traceback
from pathlib import Path

from bench.runner import run_job
from bench.table import HEADER, format_row
from bench.workloads import CUDA_STEP_FACTOR, DEFAULT_WORKLOADS, PEER_MODES, WORKLOADS, build_job

from lmtrain.errors import InputError


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=DEFAULT_WORKLOADS,
        help="a workload name and any key=value overrides, as one argument. "
        f"Names: {', '.join(WORKLOADS)}",
    )
    parser.add_argument("--common", default="", help="key=value overrides for every workload")
    parser.add_argument("--config", help="config that replaces each workload's config")
    parser.add_argument(
        "--steps",
        type=int,
        help="number of steps for lmtrain and the peers; the first 20%% are warm-up. Default: the "
        f"workload's, times {CUDA_STEP_FACTOR} for lmtrain's training on CUDA",
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="measurements per median (default: %(default)s)"
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEER_MODES,
        help="peer modes. Default: eager and compiled, and on CUDA also reduce-overhead",
    )
    parser.add_argument(
        "--lock",
        type=Path,
        metavar="FILE",
        help="run lmtrain and the peers concurrently, each holding an exclusive lock on FILE "
        "while it is timed. Several commands can share FILE",
    )
    return parser


def main():
    parser = build_parser()
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {args.repeats}")
    exit_status = 0
    # In the working directory, since the system's temporary directory may be a RAM disk.
    with tempfile.TemporaryDirectory(dir=".", prefix="benchmark-") as directory:
        try:
            if args.lock:
                args.lock.touch()
            jobs = [
                build_job(
                    shlex.split(f"{workload} {args.common}"),
                    Path(directory),
                    args.config,
                    args.steps,
                    args.lock,
                )
                for workload in args.workloads
            ]
        except (InputError, OSError) as error:
            parser.error(str(error))
        print(HEADER, flush=True)
        for job in jobs:
            try:
                print(format_row(job, run_job(job, args.peers, args.repeats)), flush=True)
            except Exception:  # the remaining workloads can still be measured
                print(f"{job.label} failed:\n{traceback.format_exc()}", file=sys.stderr)
                exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
