"""Incremental decoding, in the segments that evaluation uses, and sampling of the next token."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from lmtrain.config.schema import Config
from lmtrain.data.batching import SegmentLayout
from lmtrain.data.tokenization import EOS
from lmtrain.data.vocabulary import Vocabulary
from lmtrain.errors import InputError
from lmtrain.models.language_model import LanguageModel
from lmtrain.models.output import ClusterDistribution, ModelOutput
from lmtrain.models.pointers import NeuralCache
from lmtrain.models.state import KeyValueCache

LogProbs = NDArray[np.float32]

# <eos> does not count as a word, so without this limit generation might never end.
_MAX_CONSECUTIVE_EOS = 3


@dataclass(frozen=True)
class Prediction:
    word: str
    probability: float
    """Under the full distribution, which includes `<unk>`."""


class IncrementalDecoder:
    """Runs the model on one text that arrives a few tokens at a time."""

    def __init__(self, model: LanguageModel, config: Config, cache: NeuralCache | None) -> None:
        self._model, self._device = model, model.device
        self._layout = SegmentLayout.for_evaluation(config)
        with model.use_eval_mode():
            self._state = model.init_state(
                1, config.eval_context, max_slot_count=0, neural_cache=cache
            )
        self._cached_count = 0
        self._start_segment([], self._layout.first_length)

    def read_tokens(self, ids: Sequence[int]) -> Iterator[ModelOutput]:
        """Yield the output for `ids`, in one part for each segment that they extend into."""
        start = 0
        while part := ids[start : start + self._missing_length]:
            start += len(part)
            self._missing_length -= len(part)
            self._segment_ids += part
            # A full segment is read again without the cache, which produces the next memory.
            cache = self._cache if self._missing_length else None
            inputs = self._segment_ids[self._cached_count if cache else 0 :]
            output, self._state = self._model(
                torch.tensor([inputs], device=self._device),
                self._state,
                len(part),
                missing_length=self._missing_length,
                cache=cache,
            )
            if cache:
                self._cached_count = len(self._segment_ids)
            else:
                overlap_start = max(0, len(self._segment_ids) - self._layout.overlap)
                self._start_segment(self._segment_ids[overlap_start:], self._layout.stride)
            yield output

    def predict_next_token(self, ids: Sequence[int]) -> ModelOutput:
        """Read `ids`, and return the output at the last of them."""
        (output,) = deque(self.read_tokens(ids), maxlen=1)
        return output.select_last_position()

    def _start_segment(self, overlap_ids: list[int], length: int) -> None:
        self._segment_ids, self._missing_length = overlap_ids, length
        self._cache = KeyValueCache()
        self._cached_count = 0


class Sampler:
    """Applies the temperature first, then top-k, then top-p to the remaining words."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise InputError(
                f"temperature must be finite and at least 0 (greedy), got {temperature}"
            )
        if top_k is not None and top_k < 1:
            raise InputError(f"top-k must be at least 1, got {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, got {top_p}")
        if seed is not None and seed < 0:
            raise InputError(f"seed must be at least 0, got {seed}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._generator = np.random.default_rng(seed)

    def sample_token(
        self, clusters: Sequence[ClusterDistribution], banned_ids: Sequence[int] = ()
    ) -> int:
        if not self._temperature:
            return _find_most_probable(clusters, banned_ids)
        if self._top_k or self._top_p or self._temperature > 1:
            parts = [_compute_allowed_log_probs(cluster, banned_ids) for cluster in clusters]
            return self._sample_from_vocabulary(np.concatenate(parts))
        return self._sample_by_cluster(clusters, banned_ids)

    def _sample_by_cluster(
        self, clusters: Sequence[ClusterDistribution], banned_ids: Sequence[int]
    ) -> int:
        """Sample exactly by rejection, computing a tail cluster only once it is drawn.

        At a temperature of at most 1, a cluster's total weight is at most that of a single word
        with the cluster's whole mass. That bound replaces the cluster until it is drawn.
        """
        computed = {0: _compute_allowed_log_probs(clusters[0], banned_ids)}
        bounds = np.array([cluster.log_mass for cluster in clusters], np.float32)
        while True:
            parts = [computed.get(i, bounds[i : i + 1]) for i in range(len(clusters))]
            maximum = max(part.max() for part in parts)
            weights = [self._compute_weights(part, maximum) for part in parts]
            index = self._draw_index(np.array([part.sum() for part in weights]))
            if index not in computed:
                computed[index] = _compute_allowed_log_probs(clusters[index], banned_ids)
                bound = weights[index][0]
                weights[index] = self._compute_weights(computed[index], maximum)
                if self._generator.random() * bound >= weights[index].sum():
                    continue
            return clusters[index].start + self._draw_index(weights[index])

    def _sample_from_vocabulary(self, log_probs: LogProbs) -> int:
        ids = np.arange(len(log_probs))
        if self._top_k and self._top_k < len(ids):
            ids = np.sort(log_probs.argpartition(-self._top_k)[-self._top_k :])
            log_probs = log_probs[ids]
        weights = self._compute_weights(log_probs, log_probs.max())
        if self._top_p:
            descending = np.sort(weights)[::-1]
            totals = descending.cumsum()
            weights[weights < descending[totals.searchsorted(self._top_p * totals[-1])]] = 0
        return int(ids[self._draw_index(weights)])

    def _compute_weights(self, log_probs: LogProbs, maximum: np.float32) -> NDArray[np.float64]:
        weights: NDArray[np.float64] = np.subtract(log_probs, maximum, dtype=float)
        with np.errstate(over="ignore"):
            return np.exp(weights / self._temperature, out=weights)

    def _draw_index(self, weights: NDArray[np.float64]) -> int:
        totals = weights.cumsum()
        return int(totals.searchsorted(self._generator.random() * totals[-1], side="right"))


def validate_model_output(value: float) -> None:
    """Reject a NaN or infinite `value`, which weights that are finite but too large can produce."""
    if not math.isfinite(value):
        raise InputError(
            f"the model's output is {value}, because its weights have diverged or are corrupt. "
            "Use another checkpoint"
        )


def _compute_allowed_log_probs(cluster: ClusterDistribution, banned_ids: Sequence[int]) -> LogProbs:
    log_probs: LogProbs = cluster.compute_log_probs().cpu().numpy()
    validate_model_output(float(log_probs.max()))
    for banned_id in banned_ids:
        if 0 <= banned_id - cluster.start < len(log_probs):
            log_probs[banned_id - cluster.start] = -np.inf
    return log_probs


def _find_most_probable(clusters: Sequence[ClusterDistribution], banned_ids: Sequence[int]) -> int:
    best_id, best_log_prob = 0, -math.inf
    for cluster in clusters:
        if cluster.log_mass > best_log_prob or math.isnan(cluster.log_mass):  # NaN raises
            log_probs = _compute_allowed_log_probs(cluster, banned_ids)
            if log_probs.max() > best_log_prob:
                best_id, best_log_prob = cluster.start + int(log_probs.argmax()), log_probs.max()
    return best_id


def predict_top_k(
    decoder: IncrementalDecoder, vocabulary: Vocabulary, ids: list[int], count: int
) -> list[Prediction]:
    log_probs = decoder.predict_next_token(ids).compute_log_probs()[0, 0].cpu().double().numpy()
    validate_model_output(log_probs.max())
    order = np.argsort(-log_probs, kind="stable")
    top_ids = order[order != vocabulary.unknown_id][:count]
    return [Prediction(vocabulary.words[i], float(np.exp(log_probs[i]))) for i in top_ids]


def generate_tokens(
    decoder: IncrementalDecoder,
    vocabulary: Vocabulary,
    ids: list[int],
    sampler: Sampler,
    word_count: int,
) -> Iterator[str]:
    """Yield `word_count` words that continue `ids`, and any `<eos>` between them."""
    eos_count = 0
    while word_count:
        banned_ids = [vocabulary.unknown_id]
        if eos_count == _MAX_CONSECUTIVE_EOS:
            banned_ids.append(vocabulary.ids[EOS])
        ids = [sampler.sample_token(decoder.predict_next_token(ids).split_by_cluster(), banned_ids)]
        token = vocabulary.words[ids[0]]
        eos_count = eos_count + 1 if token == EOS else 0
        word_count -= token != EOS
        yield token
