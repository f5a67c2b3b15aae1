"""Convert text files to batches of token ids. Only `batching` imports torch."""
