"""Console output, file I/O and torch runtime state."""
