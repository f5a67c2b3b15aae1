"""Distinguishing a run that has diverged from one that only overflowed in a few steps."""

import math
from contextlib import suppress

from lmtrain.errors import LmtrainError, OutOfMemoryError
from lmtrain.inference.evaluation import evaluate_split
from lmtrain.training.state import TrainingState

_MAX_CONSECUTIVE_SKIPS = 10
# By then a dynamic loss scale is far below 1, so the scale is not what overflows.
_MAX_CONSECUTIVE_FP16_SKIPS = 40


class DivergenceError(LmtrainError):
    pass


def check_finite(state: TrainingState, metric_name: str, value: float) -> None:
    if not math.isfinite(value):
        raise _build_error(state, f"{metric_name}={value}")


def check_consecutive_skips(state: TrainingState) -> None:
    skip_count, is_fp16 = state.progress.consecutive_skips, state.precision.name == "fp16"
    if is_fp16 and skip_count >= _MAX_CONSECUTIVE_FP16_SKIPS:
        hint = (
            "Set train.precision=bf16, decrease train.loss_scale or make it dynamic, or decrease "
        )
        raise _build_error(state, f"{skip_count} consecutive steps overflowed in fp16", hint)
    if not is_fp16 and skip_count >= _MAX_CONSECUTIVE_SKIPS:
        raise _build_skip_error(state)


def check_weights_before_saving(state: TrainingState) -> None:
    """An update can ruin the weights and leave them finite, so also evaluate one batch."""
    if state.progress.consecutive_skips > 1 and state.precision.name != "fp16":
        raise _build_skip_error(state)
    check_finite(
        state, "weight sum", float(sum(p.detach().sum() for p in state.model.parameters()))
    )
    with suppress(OutOfMemoryError):  # the save must still happen
        split = state.corpus.splits["valid"]
        result = evaluate_split(state.model, split, state.config, state.distributed, lambda: True)
        check_finite(state, "validation perplexity", result.perplexity)


def _build_skip_error(state: TrainingState) -> DivergenceError:
    skip_count = state.progress.consecutive_skips
    return _build_error(state, f"grad_norm was not finite in {skip_count} consecutive steps")


def _build_error(
    state: TrainingState,
    cause: str,
    error_hint: str = "Increase scheduler.warmup_step, or decrease train.clip or ",
) -> DivergenceError:
    progress = state.progress
    message = (
        f"training diverged at or before step {progress.step}: {cause}. Existing checkpoints are "
        f"unchanged. {error_hint}optimizer.lr (currently {state.config.optimizer.lr})"
    )
    if progress.best_step:
        message += f". To resume from best.pt, at step {progress.best_step}, move last.pt away"
    return DivergenceError(message)
