"""Set up .venv and run the linter, the type checker and the tests. Pass arguments to pytest."""

import os
import sys

from environment import install_project, run_module

install_project(".[dev]")
run_module("ruff", "check")
run_module("ruff", "format", "--check")
run_module("mypy")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # so that two workers do not oversubscribe the CPU
run_module("pytest", "--numprocesses=2", "--dist=worksteal", *sys.argv[1:])
