"""Implementation of benchmark.py. Only its subprocesses import torch."""
