"""Load and validate encoded splits."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lmtrain.config.schema import Config, DataConfig
from lmtrain.data.datasets import SPLITS, TEXT_SPLIT
from lmtrain.data.preprocessing import Preprocessor, SplitSummary
from lmtrain.data.sources import Source, resolve_source
from lmtrain.data.tokenization import get_start_token, read_chunks
from lmtrain.data.user_text import UserTextTokenizer
from lmtrain.data.vocabulary import ID_DTYPE, TokenIds, Vocabulary
from lmtrain.errors import InputError
from lmtrain.utils.console import track_byte_progress

if TYPE_CHECKING:
    from lmtrain.distributed.context import DistributedContext

# Replaces each of the user's paths in a checkpoint.
OMITTED_PATH = "<omitted>"


@dataclass(frozen=True)
class Split:
    name: str
    ids: TokenIds
    start_id: int
    unknown_id: int
    summary: SplitSummary

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def unknown_rate(self) -> float:
        return self.summary["unknown"] / len(self)

    @property
    def fingerprint(self) -> str:
        return self.summary["fingerprint"]


@dataclass(frozen=True)
class Corpus:
    config: DataConfig
    vocabulary: Vocabulary
    splits: dict[str, Split]
    source: Source

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: split.fingerprint for name, split in self.splits.items()}


def load_corpus(
    config: DataConfig,
    split_names: Sequence[str] = SPLITS,
    vocabulary: Vocabulary | None = None,
    *,
    should_extend: bool = False,
) -> Corpus:
    """Load `split_names` encoded with `vocabulary`, which defaults to the training split's.

    With `should_extend`, the training split's new words are first appended to `vocabulary`.
    """
    if config.source == OMITTED_PATH:
        raise InputError(
            "data.source is unknown: a checkpoint holds no paths, and its run's config.yaml is not "
            "beside this one. Pass data.source=PATH with the run's text"
        )
    source, splits = resolve_source(config, split_names), {}
    # When extending, data.max_vocab limits the result, not the candidates.
    counting_config = config.model_copy(update={"max_vocab": None}) if should_extend else config
    with ExitStack() as exit_stack:
        preprocessor = Preprocessor(source, counting_config, exit_stack)
        if vocabulary is None:
            vocabulary = preprocessor.load_vocabulary()
        elif should_extend:
            vocabulary = vocabulary.extend_with(preprocessor.load_vocabulary(), config.max_vocab)
        start_id = vocabulary.ids[get_start_token(config)]
        for name in split_names:
            ids, summary = preprocessor.load_split(name, vocabulary)
            splits[name] = Split(name, ids, start_id, vocabulary.unknown_id, summary)
    return Corpus(config, vocabulary, splits, source)


def load_distributed_corpus(
    config: Config,
    distributed: "DistributedContext",
    split_names: Sequence[str] = SPLITS,
    vocabulary: Vocabulary | None = None,
    *,
    should_extend: bool = False,
) -> Corpus:
    """Load the corpus on every rank, and verify that all ranks have the same config and text."""
    corpus = distributed.run_local_rank_zero_first(
        lambda: load_corpus(config.data, split_names, vocabulary, should_extend=should_extend)
    )
    if distributed.is_single_process:
        return corpus
    # Compare fingerprints, because the path in data.source may differ between machines.
    values = config.to_flat_dict() | {"data.source": corpus.fingerprints}
    rank_zero_config, *other_configs = distributed.all_gather_objects(values)
    for rank, rank_config in enumerate(other_configs, start=1):
        for key, expected in rank_zero_config.items():
            actual = rank_config.get(key)
            if actual == expected:
                continue
            if key == "data.source":
                raise InputError(
                    f"the text in data.source differs between ranks 0 and {rank}. "
                    "Use the same files on every machine"
                )
            raise InputError(
                f"{key} must be equal on all ranks, got {expected} on rank 0 and {actual} on "
                f"rank {rank}. Use the same config on every machine"
            )
    return corpus


def load_text_corpus(path: Path, tokenizer: UserTextTokenizer) -> Corpus:
    """Encode the whole file at `path` as the single split `TEXT_SPLIT`, without caching."""
    config = tokenizer.config.model_copy(update={"source": str(path)})
    vocabulary = tokenizer.vocabulary
    with track_byte_progress(f"Reading {path.name}", path.stat().st_size) as progress_callback:
        line_mode, chunks = read_chunks(path, config, progress_callback if path.is_file() else None)
        buffer = bytearray()
        for chunk in chunks:
            buffer += vocabulary.encode(tokenizer.tokenize_chunk(chunk)).tobytes()
    ids = np.frombuffer(buffer, ID_DTYPE)
    if not len(ids) or (config.eos and (ids == tokenizer.start_id).all()):
        raise InputError(f"{path} contains no words")
    summary = SplitSummary(
        tokens=len(ids),
        marks=vocabulary.count_non_words(ids),
        unknown=int(np.count_nonzero(ids == vocabulary.unknown_id)),
        fingerprint=hashlib.sha256(buffer).hexdigest(),
        readings={line_mode: 1},
        blocks=0,
    )
    split = Split(TEXT_SPLIT, ids, tokenizer.start_id, vocabulary.unknown_id, summary)
    return Corpus(config, vocabulary, {TEXT_SPLIT: split}, Source())


def validate_unknown_rate(corpus: Corpus, checkpoint_path: Path | None = None) -> None:
    """Reject a split that is over 50% `<unk>`. `checkpoint_path` is the vocabulary's origin."""
    for split in corpus.splits.values():
        # Exclude <eos> and punctuation: they are known in any text and would dilute the rate.
        word_count = len(split) - split.summary["marks"]
        unknown_count = split.summary["unknown"]
        if unknown_count > word_count / 2:
            error_hint = _build_unknown_rate_hint(corpus, split, checkpoint_path)
            raise InputError(
                f"{unknown_count / word_count:.0%} of the words in the {split.name} split of "
                f"{corpus.config.source} map to <unk>; the maximum is 50%, because <unk> is easy "
                f"to predict and makes perplexity misleadingly low. {error_hint}"
            )


def _build_unknown_rate_hint(corpus: Corpus, split: Split, checkpoint_path: Path | None) -> str:
    if checkpoint_path:
        remedy = "Fine-tune it, or train a new model, on this text"
        return f"They are outside the vocabulary of {checkpoint_path}. {remedy}"
    config, remedies = corpus.config, []
    if config.max_vocab and len(corpus.vocabulary) >= config.max_vocab:
        remedies.append(f"increase data.max_vocab (currently {config.max_vocab})")
    if config.min_freq not in ("auto", 1):
        remedies.append(f"decrease data.min_freq (currently {config.min_freq})")
    if not remedies and config.tokenizer == "words":
        remedies.append("set data.tokenizer=characters")
    elif not remedies and config.tokenizer != "characters":
        remedies.append(
            f"set data.tokenizer=words if the text has no spaces ({config.tokenizer} then treats "
            "each line as one token)"
        )
    if split.name != "train":
        remedies.append(f"train on more text similar to the {split.name} split")
    return f"To fix this, {', or '.join(remedies) or 'use text with fewer literal <unk> tokens'}"
