"""Numerical operations. Each has a reference implementation and may have a tuned kernel."""
