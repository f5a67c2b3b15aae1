"""Using a model: evaluation, scoring, prediction and generation."""
