"""The log-probability of each line of a text, and the surprisal of each word."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from lmtrain.config.schema import Config
from lmtrain.data.batching import SegmentLayout
from lmtrain.data.tokenization import EOS
from lmtrain.data.user_text import TokenSpan, UserTextTokenizer
from lmtrain.data.vocabulary import TokenIds
from lmtrain.inference.generation import IncrementalDecoder, validate_model_output
from lmtrain.models.language_model import LanguageModel
from lmtrain.models.output import DeferredLosses, compute_deferred_losses
from lmtrain.models.pointers import NeuralCache
from lmtrain.utils.files import validate_text_length
from lmtrain.utils.runtime import retain_freed_memory

Losses = NDArray[np.float64]
Indices = NDArray[np.int64]

# <unk> covers all unknown words together. Each is assumed to be one of ten million.
UNKNOWN_PENALTY = math.log(10_000_000)
_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 16_384
_MIN_SOFTMAX_TOKENS = 4096


@dataclass(frozen=True, slots=True)
class WordScore:
    word: str
    """The word as it appears in the text."""
    surprisal: float | None
    """In bits. None for a word outside the vocabulary."""
    known: bool
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Score:
    line: int
    """The line number, counting from 1."""
    text: str
    log_prob: float
    """A natural logarithm, with a penalty for each unknown word."""
    tokens: int
    unknown: int
    words: list[WordScore] | None = None


class Scorer:
    """Scores a text that may arrive in several portions of lines."""

    def __init__(
        self,
        model: LanguageModel,
        config: Config,
        tokenizer: UserTextTokenizer,
        cache: NeuralCache | None,
        *,
        per_word: bool,
        running_context: bool,
        batch_size: int | None,
    ) -> None:
        self._model, self._tokenizer, self._cache = model, tokenizer, cache
        self._context, self._layout = config.eval_context, SegmentLayout.for_evaluation(config)
        self._per_word, self._batch_size = per_word, batch_size
        self._decoder = IncrementalDecoder(model, config, cache) if running_context else None
        self._next_input_id = tokenizer.start_id
        self._line_count = 0

    def score_lines(self, lines: Sequence[str]) -> list[Score]:
        vocabulary = self._tokenizer.vocabulary
        for line_number, line in enumerate(lines, start=self._line_count + 1):
            validate_text_length(len(line), f"line {line_number:,}")
        line_spans = [self._tokenizer.tokenize_line(line) for line in lines]
        ids = vocabulary.encode([span[0] for spans in line_spans for span in spans])
        offsets = np.cumsum([0, *map(len, line_spans)])
        if self._decoder:
            losses = self._compute_running_losses(self._decoder, ids)
        else:
            # For a short text, releasing the retained memory would cost more than it saves.
            is_long = len(ids) >= _MIN_SOFTMAX_TOKENS
            with retain_freed_memory(self._model.device) if is_long else nullcontext():
                losses = self._compute_isolated_losses(ids, offsets)
        validate_model_output(losses.sum())
        is_unknown = ids == vocabulary.unknown_id
        return [
            self._build_score(line, spans, losses[start:end], is_unknown[start:end])
            for line, spans, (start, end) in zip(lines, line_spans, pairwise(offsets), strict=True)
        ]

    def _build_score(
        self, text: str, spans: list[TokenSpan], losses: Losses, is_unknown: NDArray[np.bool_]
    ) -> Score:
        self._line_count += 1
        unknown_count = int(np.count_nonzero(is_unknown))
        log_prob = 0.0 - float(losses.sum()) - UNKNOWN_PENALTY * unknown_count
        word_scores = None
        if self._per_word:
            tokens = zip(spans, (losses / math.log(2)).tolist(), is_unknown.tolist(), strict=True)
            word_scores = [
                WordScore(
                    text[start:end] or EOS, None if unknown else bits, not unknown, start, end
                )
                for (_, start, end), bits, unknown in tokens
            ]
        return Score(self._line_count, text, log_prob, len(spans), unknown_count, word_scores)

    def _compute_running_losses(self, decoder: IncrementalDecoder, ids: TokenIds) -> Losses:
        input_ids: list[int] = [self._next_input_id, *ids.tolist()]
        self._next_input_id = input_ids.pop()
        losses, start = np.empty(len(ids)), 0
        for output in decoder.read_tokens(input_ids):
            end = start + output.hidden_states.shape[1]
            targets = self._copy_ids_to_device(ids[None, start:end])
            losses[start:end], start = output.compute_token_losses(targets)[0].cpu().numpy(), end
        return losses

    def _compute_isolated_losses(self, ids: TokenIds, offsets: Indices) -> Losses:
        """Score each line from the start symbol, in batches of lines of similar length."""
        starts, lengths = offsets[:-1], np.diff(offsets)
        input_ids = np.roll(ids, 1)
        input_ids[starts[lengths > 0]] = self._tokenizer.start_id
        losses = np.empty(len(ids))
        pending: list[tuple[Indices, DeferredLosses]] = []

        def flush_pending() -> None:
            indices, parts = zip(*pending, strict=True)
            losses[np.concatenate(indices)] = compute_deferred_losses(parts).cpu().numpy()
            pending.clear()

        for lines in self._group_by_length(lengths):
            for segment in self._run_segments(input_ids, ids, starts[lines], lengths[lines]):
                pending.append(segment)
                if sum(len(indices) for indices, _ in pending) >= _MIN_SOFTMAX_TOKENS:
                    flush_pending()
        if pending:
            flush_pending()
        return losses

    def _group_by_length(self, lengths: Indices) -> Iterator[NDArray[np.intp]]:
        """Yield batches of line indices, longest lines first."""
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        max_tokens = _CPU_BATCH_TOKENS if self._model.device.type == "cpu" else _GPU_BATCH_TOKENS
        while len(order):
            width = min(lengths[order[0]], self._context.bptt)
            batch_size = self._batch_size or max(1, max_tokens // width)
            yield order[:batch_size]
            order = order[batch_size:]

    def _run_segments(
        self, input_ids: TokenIds, target_ids: TokenIds, starts: Indices, lengths: Indices
    ) -> Iterator[tuple[Indices, DeferredLosses]]:
        """Yield each segment's token indices and losses. `lengths` must be descending."""
        model, layout = self._model, self._layout
        state = model.init_state(
            len(starts), self._context, max_slot_count=0, neural_cache=self._cache
        )
        for start, end in pairwise([0, *layout.get_lengths(lengths[0]).cumsum().tolist()]):
            line_count = np.count_nonzero(lengths > start)
            indices = starts[:line_count, None] + np.arange(max(0, start - layout.overlap), end)
            output, state = model(
                self._copy_ids_to_device(input_ids.take(indices, mode="clip")),
                state.select_columns(slice(line_count)),
                end - start,
                missing_length=layout.count_missing_tokens(start, end),
            )
            indices = indices[:, start - end :]
            mask = np.arange(start, end) < lengths[:line_count, None]
            targets = self._copy_ids_to_device(target_ids.take(indices, mode="clip"))
            device_mask = torch.from_numpy(mask).to(model.device)
            yield indices[mask], output.defer_token_losses(targets, device_mask)

    def _copy_ids_to_device(self, ids: TokenIds) -> torch.Tensor:
        return torch.from_numpy(ids.astype(np.int64)).to(self._model.device)
