"""Estimate the part of `train.max_minutes` that the end of a run needs."""

from contextlib import suppress

from lmtrain.errors import OutOfMemoryError
from lmtrain.inference.cache_tuning import build_tuning_pass
from lmtrain.inference.evaluation import EvaluationPass
from lmtrain.models.language_model import count_parameters
from lmtrain.models.pointers import NeuralCache
from lmtrain.training.state import TrainingState

_PLOT_AND_EXIT_SECONDS = 1.5
# Saving last.pt, and saving best.pt twice, at the rate under "Stopping and resuming" in results.md.
_SAVE_SECONDS_PER_PARAMETER = 1e-7


class FinalPhaseEstimate:
    """The time of the last validation, the saves, the cache's tuning and the test."""

    def __init__(self, state: TrainingState) -> None:
        """Time a few batches of each pass. Every rank must call this."""
        model, config, distributed = state.evaluated_model, state.config, state.distributed
        valid, test = state.corpus.splits["valid"], state.corpus.splits["test"]
        passes = [
            EvaluationPass(model, valid, config, distributed),
            build_tuning_pass(model, valid, config, distributed),
            EvaluationPass(model, test, config, distributed),
        ]
        if config.eval.cache_size:
            cache = NeuralCache(config.eval.cache_size, sharpness=1.0, weight=0.1)
            passes.append(EvaluationPass(model, test, config, distributed, cache))
        seconds = distributed.all_reduce_max(*map(_estimate_pass_seconds, passes))
        self.validation_seconds = seconds[0]
        self._validation_multiple = sum(seconds) / seconds[0] if seconds[0] else 1.0
        save_seconds = _SAVE_SECONDS_PER_PARAMETER * count_parameters(model)
        self._fixed_seconds = _PLOT_AND_EXIT_SECONDS + save_seconds

    @property
    def seconds(self) -> float:
        """Scales with `validation_seconds`, which the trainer replaces by each measured time."""
        return self._fixed_seconds + self._validation_multiple * self.validation_seconds


def _estimate_pass_seconds(evaluation_pass: EvaluationPass) -> float:
    with suppress(OutOfMemoryError):  # the pass itself reports it, after a checkpoint is saved
        return evaluation_pass.estimate_seconds()
    return 0.0
