"""The config schema, and its parsing, resolution and validation. Never imports torch."""
