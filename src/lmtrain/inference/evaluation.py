"""Measure the loss on a split."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from lmtrain.config.schema import Config, ContextConfig, compute_rank_columns
from lmtrain.data.batching import EvaluationColumns, SegmentLayout
from lmtrain.data.corpus import Split
from lmtrain.data.statistics import MAX_REPEAT_RATE
from lmtrain.distributed.context import DistributedContext
from lmtrain.errors import translate_oom_errors
from lmtrain.inference.scoring import UNKNOWN_PENALTY
from lmtrain.models.language_model import LanguageModel
from lmtrain.models.pointers import NeuralCache
from lmtrain.runs.metrics import (
    OLD_RECORD_DEFAULTS,
    MetricRecord,
    compute_perplexity,
    format_perplexity,
)
from lmtrain.utils.console import create_progress_bar
from lmtrain.utils.runtime import copy_to_device, retain_freed_memory

_MAX_TIMED_BATCHES = 10
_MIN_BATCHES_PER_TIMED_BATCH = 10


@dataclass(frozen=True)
class Evaluation:
    split: str
    loss: float
    tokens: int
    unknown_rate: float
    partial: bool
    batch_size: int
    context: ContextConfig
    stride: int | None
    cache: NeuralCache | None = None
    repeat_rate: float | None = None
    """The fraction of the text that repeats what the model was fitted to, if that is known."""
    primed: bool = True
    """False in a result recorded before release 0.7, whose columns started without context."""

    @property
    def perplexity(self) -> float:
        return compute_perplexity(self.loss)

    @property
    def penalized_loss(self) -> float:
        return self.loss + self.unknown_rate * UNKNOWN_PENALTY

    @property
    def penalized_perplexity(self) -> float:
        """Return the perplexity with `score`'s penalty for unknown words, which are then costly."""
        return compute_perplexity(self.penalized_loss)

    @property
    def bits_per_token(self) -> float:
        return self.loss / math.log(2)

    def to_record(self) -> MetricRecord:
        return {
            "split": self.split,
            "loss": self.loss,
            "perplexity": self.perplexity,
            "bits_per_token": self.bits_per_token,
            "tokens": self.tokens,
            "unknown_rate": self.unknown_rate,
            "penalized_perplexity": self.penalized_perplexity,
            "repeat_rate": self.repeat_rate,
            "partial": self.partial,
            "primed": self.primed,
            "batch_size": self.batch_size,
            **asdict(self.context),
            "stride": self.stride,
        } | (self.cache.to_record() if self.cache else {"cache_size": 0})

    @classmethod
    def from_record(cls, record: MetricRecord) -> Self:
        record = OLD_RECORD_DEFAULTS | record
        record["context"] = ContextConfig(*(record[field.name] for field in fields(ContextConfig)))
        record["cache"] = None  # a run's own results exclude the cache
        record["loss"] = math.nan if record["loss"] is None else record["loss"]
        return cls(*(record[field.name] for field in fields(cls)))

    def format_summary(self) -> str:
        is_repeated = (self.repeat_rate or 0) > MAX_REPEAT_RATE
        return (
            f"{self.split} perplexity {format_perplexity(self.loss)}"
            f"{' (partial)' if self.partial else ''}{f' with {self.cache}' if self.cache else ''}"
            f" | loss {self.loss:.4f} | "
            f"{self.tokens:,} tokens | {self.unknown_rate:.2%} unknown"
            f"{f' | {self.repeat_rate:.0%} repeated' if is_repeated else ''}"
        )

    def __str__(self) -> str:
        penalized = f" | {format_perplexity(self.penalized_loss)} with unknown words penalized"
        return self.format_summary() + (penalized if self.unknown_rate else "")


def evaluate_split(
    model: LanguageModel,
    split: Split,
    config: Config,
    distributed: DistributedContext | None = None,
    should_stop: Callable[[], object] = lambda: False,
    cache: NeuralCache | None = None,
) -> Evaluation:
    """Predict each token of `split` once, from earlier tokens only, in fp32.

    `should_stop` is called after each batch.
    """
    distributed = distributed or DistributedContext()
    totals = EvaluationPass(model, split, config, distributed, cache).sum_losses(should_stop)
    return Evaluation(
        split=split.name,
        loss=float(totals.loss) / totals.token_count,
        tokens=totals.token_count,
        unknown_rate=totals.unknown_count / totals.token_count,
        partial=totals.token_count < len(split),
        batch_size=config.eval.batch_size,
        context=config.eval_context,
        stride=config.eval.stride,
        cache=cache,
    )


class LossTotals(NamedTuple):
    loss: NDArray[np.float64]  # a scalar, or one for each setting of a grid of caches
    token_count: int
    unknown_count: int


class EvaluationPass:
    """One pass over a split, whose columns are divided among the ranks."""

    def __init__(
        self,
        model: LanguageModel,
        split: Split,
        config: Config,
        distributed: DistributedContext,
        cache: NeuralCache | None = None,
    ) -> None:
        segments, self._context = SegmentLayout.for_evaluation(config), config.eval_context
        if config.eval.max_steps:
            token_count = config.eval.max_steps * config.eval.batch_size * segments.stride
            split = replace(split, ids=split.ids[:token_count])
        self._model, self._split, self._distributed, self._cache = model, split, distributed, cache
        priming_length = model.count_context_tokens(self._context, cache) + segments.overlap
        self._layout = layout = EvaluationColumns(split, config, priming_length)
        rank_columns = compute_rank_columns(layout.column_count, distributed.world_size)
        self._columns = rank_columns[distributed.rank]
        self._batch_count = layout.batch_count if self._columns else 0

    def sum_losses(self, should_stop: Callable[[], object]) -> LossTotals:
        """Return the totals over all ranks. `should_stop` is called after each batch."""
        indices = create_progress_bar(iterable=range(self._batch_count), desc=self._split.name)
        rank_totals = self._distributed.run_on_all_ranks(
            lambda: self._run_batches(takewhile(lambda i: not (i and should_stop()), indices))
        )
        losses, token_counts, unknown_counts = zip(
            *self._distributed.all_gather_objects(rank_totals), strict=True
        )
        return LossTotals(sum(losses, np.zeros(())), sum(token_counts), sum(unknown_counts))

    def estimate_seconds(self) -> float:
        """Extrapolate this rank's time for `sum_losses` from evenly spaced batches."""
        if not self._batch_count:
            return 0.0
        count = min(self._batch_count // _MIN_BATCHES_PER_TIMED_BATCH + 1, _MAX_TIMED_BATCHES)
        indices = [(2 * index + 1) * self._batch_count // (2 * count) for index in range(count)]
        slot_count = indices[-1] * self._context.bptt
        self._run_batches(indices[-1:], slot_count)  # triggers torch's lazy initialization
        start_time = time.perf_counter()
        self._run_batches(indices, slot_count)
        return (time.perf_counter() - start_time) * self._batch_count / count

    @torch.no_grad()
    @translate_oom_errors("in evaluation", "Decrease eval.batch_size or eval.bptt")
    def _run_batches(self, indices: Iterable[int], slot_count: int = 0) -> LossTotals:
        """Read from the device only once. For timing, `slot_count` slots start as if filled."""
        model, clusters, device = self._model, self._model.clusters, self._model.device
        dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS lacks float64
        loss = torch.zeros((), dtype=dtype, device=device)
        token_count = unknown_count = 0
        with model.use_eval_mode(), retain_freed_memory(device):
            state = model.init_state(
                len(self._columns),
                self._context,
                max_slot_count=slot_count,
                neural_cache=self._cache,
            )
            state = replace(state, has_empty_slots=False)
            for index in indices:
                (inputs, targets), mask, missing_length = self._layout.get_batch(
                    index, self._columns
                )
                output, state = model(
                    copy_to_device(inputs, device),
                    state,
                    targets.shape[1],
                    missing_length=missing_length,
                    capacities=clusters.compute_capacities(inputs),
                )
                scored_columns = mask.any(1).nonzero()[:, 0].tolist()
                if not scored_columns:
                    continue
                scored = slice(scored_columns[0], scored_columns[-1] + 1)
                targets, mask = targets[scored], mask[scored]
                losses = output.select_columns(scored).compute_token_losses(
                    copy_to_device(targets, device), clusters.compute_capacities(targets)
                )
                losses = torch.where(copy_to_device(mask, device), losses, 0)
                loss = loss + losses.sum((-2, -1), dtype=dtype)
                token_count += int(mask.sum())
                unknown_count += int((targets[mask] == self._split.unknown_id).sum())
        return LossTotals(loss.cpu().double().numpy(), token_count, unknown_count)
