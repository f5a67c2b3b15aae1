"""Set up .venv in the repository, for the scripts that may use only the standard library."""

import os
import subprocess
import sys
import venv
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
VENV_DIRECTORY = REPOSITORY_ROOT / ".venv"
VENV_PYTHON = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
CONSTRAINTS_PATH = REPOSITORY_ROOT / "scripts" / "constraints.txt"


def install_project(target: str) -> None:
    """Install `target`, such as `.[dev]`, unless .venv has it from the same requirements."""
    stamp_path = VENV_DIRECTORY / f"installed{target}"
    pyproject = (REPOSITORY_ROOT / "pyproject.toml").read_bytes()
    cache_key = pyproject + CONSTRAINTS_PATH.read_bytes() + bytes(REPOSITORY_ROOT)
    if stamp_path.exists() and stamp_path.read_bytes() == cache_key:
        return
    print(f"Installing lmtrain and its dependencies in {VENV_DIRECTORY}", file=sys.stderr)
    venv.create(VENV_DIRECTORY, with_pip=True, symlinks=os.name != "nt")
    run_module("pip", "install", "--constraint", str(CONSTRAINTS_PATH), "--editable", target)
    stamp_path.write_bytes(cache_key)


def run_module(module: str, *arguments: str, working_directory: Path = REPOSITORY_ROOT) -> None:
    """Run `module` with .venv's interpreter. If it fails, exit with its exit status."""
    process = subprocess.Popen([VENV_PYTHON, "-m", module, *arguments], cwd=working_directory)
    try:
        process.wait()
    except KeyboardInterrupt:  # the child also received SIGINT, and may be saving a checkpoint
        process.wait()
    if process.returncode:
        sys.exit(process.returncode)
