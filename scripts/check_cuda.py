"""Run the tests marked `cuda` with this interpreter, which must have lmtrain and pytest installed.

Arguments are passed to pytest.
"""

import sys
from pathlib import Path

import pytest
import torch

if torch.cuda.is_available():
    print(
        f"torch {torch.__version__} on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    )
else:
    print(f"torch {torch.__version__} detects no CUDA device, so every test will be skipped.")
tests_directory = Path(__file__).resolve().parents[1] / "tests"
sys.exit(pytest.main([str(tests_directory), "-q", "-m", "cuda", "-rfE", *sys.argv[1:]]))
