"""Command-line interface."""

from lmtrain.cli.main import main

__all__ = ["main"]
