"""Load a checkpoint for evaluation and use, as the public `Model`."""

import functools
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, overload

import torch
from torch import nn

from lmtrain.config.parsing import parse_overrides
from lmtrain.config.validation import validate_override_keys
from lmtrain.data.user_text import Detokenizer, UserTextTokenizer
from lmtrain.distributed.context import DistributedContext
from lmtrain.errors import InputError, translate_oom_errors
from lmtrain.inference.evaluation import Evaluation
from lmtrain.inference.generation import (
    IncrementalDecoder,
    Prediction,
    Sampler,
    generate_tokens,
    predict_top_k,
)
from lmtrain.inference.loading import (
    build_model_from_checkpoint,
    build_split_config,
    build_text_config,
    evaluate_corpus,
    load_eval_corpus,
    load_neural_cache,
    translate_loading_oom_errors,
)
from lmtrain.inference.scoring import Score, Scorer
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.utils.console import log_message
from lmtrain.utils.files import MAX_LINE_CHARACTERS, normalize_newlines
from lmtrain.utils.runtime import select_device, use_default_torch_settings

_MAX_PORTION_CHARACTERS = 1 << 20
_MAX_PORTION_LINES = 20_000


class Model:
    """A trained model with its tokenizer. Create one with `lmtrain.load`."""

    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        override_settings = parse_overrides(overrides)
        validate_override_keys(override_settings, "load")
        with translate_loading_oom_errors(), use_default_torch_settings():
            self._checkpoint = Checkpoint.load(path).drop_training_state()
            self._config = build_text_config(self._checkpoint, overrides)
            device = select_device(self._config.train.device)
            self._module = build_model_from_checkpoint(self._checkpoint).to(device).eval()
            self._cache = load_neural_cache(
                self._module, self._checkpoint, self._config, DistributedContext(), is_text=True
            )
        self._overrides = overrides
        has_batch_size = "eval.batch_size" in override_settings
        self._score_batch_size = self._config.eval.batch_size if has_batch_size else None
        self._tokenizer = UserTextTokenizer(self._config.data, self._checkpoint.vocabulary)

    def __repr__(self) -> str:
        kind, vocab_size = self._config.model.kind, len(self._checkpoint.vocabulary)
        return f"<lmtrain.Model: {kind}, {vocab_size:,} words, from {self._checkpoint.path}>"

    @property
    def module(self) -> nn.Module:
        """Return the underlying network. Changes to it affect the other methods."""
        return self._module

    @property
    def cache_size(self) -> int:
        """Return the size of the neural cache that all methods use, or 0 if there is none."""
        return self._config.eval.cache_size

    @property
    def vocabulary(self) -> list[str]:
        """Return the words, ordered by id."""
        return list(self._checkpoint.vocabulary.words)

    def predict(self, text: str = "", top: int = 10) -> list[Prediction]:
        """Return the `top` most probable words after `text`, including `<eos>` but not `<unk>`."""
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        _, ids = self._encode_prompt(text)
        with self._use_inference_settings():
            return predict_top_k(self._create_decoder(), self._tokenizer.vocabulary, ids, top)

    def generate(
        self,
        prompt: str = "",
        words: int = 100,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> str:
        """Return `prompt` followed by `words` sampled words. `temperature=0` decodes greedily."""
        pieces = self.stream(
            prompt, words, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        )
        return prompt + "".join(pieces)

    def stream(
        self,
        prompt: str = "",
        words: int = 100,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yield the text that `generate` appends to `prompt`, one word at a time."""
        if words < 0:
            raise InputError(f"words must be at least 0, got {words}")
        sampler = Sampler(temperature, top_k, top_p, seed)
        prompt_tokens, ids = self._encode_prompt(prompt)
        detokenizer = Detokenizer(self._config.data.tokenizer)
        detokenizer.consume_prompt(prompt, prompt_tokens)
        decoder, vocabulary = self._create_decoder(), self._tokenizer.vocabulary
        tokens = generate_tokens(decoder, vocabulary, ids, sampler, int(words))
        return map(detokenizer.decode_token, self._iterate_with_inference_settings(tokens))

    @overload
    def score(self, text: str, *, per_word: bool = ..., running_context: bool = ...) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self, text: Iterable[str], *, per_word: bool = ..., running_context: bool = ...
    ) -> list[Score]: ...
    def score(
        self, text: str | Iterable[str], *, per_word: bool = False, running_context: bool = False
    ) -> Score | list[Score]:
        """Score `text`: one line, or each line of an iterable such as an open file."""
        raw_lines = [text] if isinstance(text, str) else text
        if isinstance(text, io.TextIOBase):  # an overlong line is rejected without reading it all
            raw_lines = iter(functools.partial(text.readline, MAX_LINE_CHARACTERS + 3), "")
        lines = (line.removesuffix("\n").removesuffix("\r") for line in raw_lines)
        portions = _split_into_portions(lines)
        batches = self.score_portions(portions, per_word=per_word, running_context=running_context)
        scores = [score for batch in batches for score in batch]
        return scores[0] if isinstance(text, str) else scores

    def score_portions(
        self,
        portions: Iterable[Sequence[str]],
        *,
        per_word: bool = False,
        running_context: bool = False,
    ) -> Iterator[list[Score]]:
        """Yield the scores of each list of lines in `portions`, lazily, to bound memory use."""
        scorer = Scorer(
            self._module,
            self._config,
            self._tokenizer,
            self._cache,
            per_word=per_word,
            running_context=running_context,
            batch_size=self._score_batch_size,
        )
        for lines in portions:
            with self._use_inference_settings():
                scores = scorer.score_lines(lines)
            yield scores

    def evaluate(
        self,
        split: Literal["valid", "test"] | None = None,
        *,
        text: str | os.PathLike[str] | None = None,
    ) -> Evaluation:
        """Compute the perplexity of the run's `split` (default: test), or of the file `text`."""
        checkpoint, distributed = self._checkpoint, DistributedContext()
        text_path = None if text is None else Path(text)
        config = self._config if text_path else build_split_config(checkpoint, self._overrides)
        with self._use_inference_settings():
            corpus = load_eval_corpus(checkpoint, config, split, text_path, distributed)
            return evaluate_corpus(
                self._module, checkpoint, corpus, config, distributed, self._cache
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights of `module` to the checkpoint file `path`, in the current format."""
        checkpoint = replace(self._checkpoint, weights=dict(self._module.state_dict()))
        checkpoint.save_sketches()
        checkpoint.save(Path(path).expanduser())

    def _encode_prompt(self, text: str) -> tuple[list[str], list[int]]:
        """Return the tokens of `text`, and their ids preceded by the start token's id."""
        text, vocabulary = normalize_newlines(text), self._tokenizer.vocabulary
        token_spans = self._tokenizer.tokenize_prompt(text)
        tokens = [token for token, _, _ in token_spans]
        ids = vocabulary.encode(tokens).tolist()
        unknown_words = dict.fromkeys(
            text[start:end]
            for (_, start, end), token_id in zip(token_spans, ids, strict=True)
            if token_id == vocabulary.unknown_id
        )
        if unknown_words:
            log_message(f"Not in the vocabulary, and so read as <unk>: {' '.join(unknown_words)}")
        return tokens, [self._tokenizer.start_id, *ids]

    def _create_decoder(self) -> IncrementalDecoder:
        return IncrementalDecoder(self._module, self._config, self._cache)

    @contextmanager
    def _use_inference_settings(self) -> Iterator[None]:
        with (
            translate_oom_errors("in running the model", "Decrease eval.bptt or eval.mem_len"),
            self._module.use_eval_mode(),
            use_default_torch_settings(),
            torch.inference_mode(),
        ):
            yield

    def _iterate_with_inference_settings(self, tokens: Iterator[str]) -> Iterator[str]:
        """Compute each of `tokens` for inference, restoring the caller's settings between them."""
        while True:
            with self._use_inference_settings():
                token = next(tokens, None)
            if token is None:
                return
            yield token


def _split_into_portions(lines: Iterable[str]) -> Iterator[list[str]]:
    portion, character_count = [], 0
    for line in lines:
        portion.append(line)
        character_count += len(line)
        if character_count >= _MAX_PORTION_CHARACTERS or len(portion) == _MAX_PORTION_LINES:
            yield portion
            portion, character_count = [], 0
    yield portion
