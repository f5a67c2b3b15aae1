"""Run directories and their contents: checkpoints, metrics and reports."""
