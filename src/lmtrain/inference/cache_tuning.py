"""Tune the neural cache's sharpness and weight on validation text."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lmtrain.config.schema import Config
from lmtrain.data.corpus import Split
from lmtrain.distributed.context import DistributedContext
from lmtrain.inference.evaluation import EvaluationPass
from lmtrain.models.language_model import LanguageModel
from lmtrain.models.pointers import Mixture, NeuralCache
from lmtrain.ops.pointer_attention import PointerAttention

# For a run that leaves the cache off. Priming a larger one would dominate on a short split.
_MAX_DEFAULT_CACHE_SIZE, _MIN_DEFAULT_CACHE_FILLS = 2000, 10
_MIN_TUNING_TOKENS = 60_000
_MIN_CACHE_FILLS = 3
_CACHE_SHARPNESS_GRID = (3.0, 6.0, 9.0, 13.0, 19.0, 28.0, 42.0, 64.0)
_CACHE_WEIGHT_GRID = (
    0.003,
    0.01,
    0.02,
    0.035,
    0.05,
    0.075,
    0.1,
    0.125,
    0.15,
    0.2,
    0.25,
    0.3,
    0.4,
    0.5,
)


def build_neural_cache(
    config: Config, get_tuned_settings: Callable[[], dict[str, float] | None]
) -> NeuralCache | None:
    """Return the cache of `eval.cache_size`. Settings in `config` override the tuned ones."""
    if not config.eval.cache_size:
        return None
    overrides = {"sharpness": config.eval.cache_sharpness, "weight": config.eval.cache_weight}
    settings = {name: value for name, value in overrides.items() if value is not None}
    if settings != overrides:
        settings = (get_tuned_settings() or {}) | settings
    return NeuralCache(config.eval.cache_size, **settings)


def build_tuning_pass(
    model: LanguageModel, split: Split, config: Config, distributed: DistributedContext
) -> EvaluationPass:
    """Return the pass over the start of `split` that evaluates every setting at once."""
    default_size = min(_MAX_DEFAULT_CACHE_SIZE, 1 + len(split) // _MIN_DEFAULT_CACHE_FILLS)
    grid = _CacheGrid(config.eval.cache_size or default_size, model.device)
    prefix = replace(split, ids=split.ids[: max(_MIN_TUNING_TOKENS, _MIN_CACHE_FILLS * grid.size)])
    return EvaluationPass(model, prefix, config, distributed, grid)


def tune_neural_cache(
    model: LanguageModel,
    split: Split,
    config: Config,
    distributed: DistributedContext,
    should_stop: Callable[[], object] = lambda: False,
) -> dict[str, float]:
    """Return the sharpness and weight with the lowest loss on the start of `split`."""
    losses = build_tuning_pass(model, split, config, distributed).sum_losses(should_stop).loss
    row, column = divmod(int(losses.argmin()), len(_CACHE_WEIGHT_GRID))
    return {"sharpness": _CACHE_SHARPNESS_GRID[row], "weight": _CACHE_WEIGHT_GRID[column]}


class _CacheGrid(NeuralCache):
    """Gives mixtures of [sharpnesses, weights, batch, length]."""

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, max(_CACHE_SHARPNESS_GRID), weight=1.0)
        self._weights = torch.tensor(_CACHE_WEIGHT_GRID, device=device)[:, None, None]

    def mix_at_targets(self, attention: PointerAttention, targets: Tensor) -> Mixture:
        queries = (attention.query * (value / self.sharpness) for value in _CACHE_SHARPNESS_GRID)
        probs = [attention._replace(query=query).compute_target_probs(targets) for query in queries]
        mixture = Mixture(*(torch.stack(parts)[:, None] for parts in zip(*probs, strict=True)))
        return mixture.scale_pointer(self._weights)
