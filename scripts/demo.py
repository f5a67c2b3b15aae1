"""Set up .venv and train demo.yaml. Pass arguments to `lmtrain train`."""

import sys
from pathlib import Path

from environment import install_project, run_module

install_project(".")
run_module("lmtrain", "train", "--config", "demo.yaml", *sys.argv[1:], working_directory=Path.cwd())
