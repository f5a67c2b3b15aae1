"""Split and encode a source into the token cache.

Existing runs recompute their held-out splits with `_compute_split_spans`, so a change to its
result requires a migration.
"""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, TypedDict

import numpy as np

from lmtrain.config.schema import DataConfig
from lmtrain.data.sources import FileGroup, Source, report_encoding_errors, validate_source_encoding
from lmtrain.data.tokenization import EOS, LineMode, tokenize_file
from lmtrain.data.vocabulary import EOS_INDEX, ID_DTYPE, TokenIds, TokenIndexer, Vocabulary
from lmtrain.errors import InputError
from lmtrain.utils.console import track_byte_progress
from lmtrain.utils.decoding import EncodingError
from lmtrain.utils.files import (
    compute_digest,
    compute_file_digest,
    get_or_compute_cached,
    get_token_cache_directory,
    is_gzipped,
    open_atomic,
)

# Increment when the same files and config would produce different cache entries.
CACHE_VERSION = 5
_CHUNK_TOKENS = 1 << 16

# A derived split has 1 / _HELD_OUT_DIVISOR of the tokens, in one block per interval of the stream.
_MIN_STREAM_TOKENS = 100
_HELD_OUT_DIVISOR = 20
_MAX_HELD_OUT_TOKENS = 250_000
_MIN_BLOCK_TOKENS, _TARGET_BLOCK_TOKENS = _MIN_STREAM_TOKENS // _HELD_OUT_DIVISOR, 1000
_MIN_BLOCK_COUNT, _MAX_BLOCK_COUNT = 4, 10
# Never held out at either end, where a book has its table of contents and its license.
_MARGIN_FRACTION = 0.05
_OFFSET_IN_INTERVAL = {"valid": 0.0, "test": 0.5}
# Deterministic jitter keeps the blocks from aligning with periodic structure in the text.
_GOLDEN_RATIO, _MAX_JITTER = 0.618034, 0.35


class SplitSummary(TypedDict):
    """Describe a split's ids, so that loading need not scan them. The cache stores these keys."""

    tokens: int
    marks: int
    """Number of known non-word tokens: punctuation, spaces and `<eos>`."""
    unknown: int
    fingerprint: str
    """SHA-256 of the ids, independent of the files' paths, encoding and compression."""
    readings: dict[LineMode, int]
    """Number of files per line mode."""
    blocks: int
    """Number of blocks held out from the training text; 0 if the split has its own files."""


class TokenStream:
    """Tokenize `files` and store their `TokenIndexer` indices in `temporary_file`."""

    def __init__(self, files: FileGroup, config: DataConfig, temporary_file: IO[bytes]) -> None:
        self._file = temporary_file
        self.line_mode_counts: Counter[LineMode] = Counter()
        indexer = TokenIndexer()
        byte_count = sum(path.stat().st_size for path in files.digests)
        with track_byte_progress(f"Reading {files.path.name}", byte_count) as progress_callback:
            for path, expected_digest in files.digests.items():
                line_mode, chunks = tokenize_file(path, config, progress_callback)
                self.line_mode_counts[line_mode] += 1
                for tokens in chunks:
                    self._file.write(indexer.index_tokens(tokens).data)
                if compute_file_digest(path) != expected_digest:
                    raise InputError(
                        f"{path} was modified while it was being read. Retry after the write "
                        "has finished"
                    )
        self.unique_tokens = indexer.unique_tokens
        self._length = self._file.tell() // ID_DTYPE.itemsize
        if self.unique_tokens == [EOS]:
            raise InputError(f"{files.path} contains no words. Set data.source to non-empty text")

    def __len__(self) -> int:
        return self._length

    def read_span(self, span: range) -> TokenIds:
        self._file.seek(span.start * ID_DTYPE.itemsize)
        return np.frombuffer(self._file.read(len(span) * ID_DTYPE.itemsize), ID_DTYPE)

    def iter_chunks(self, spans: Iterable[range]) -> Iterator[TokenIds]:
        for span in spans:
            for start in range(0, len(span), _CHUNK_TOKENS):
                yield self.read_span(span[start : start + _CHUNK_TOKENS])

    def count_tokens(self, spans: Iterable[range]) -> dict[str, int]:
        counts = np.zeros(len(self.unique_tokens), np.int64)
        for indices in self.iter_chunks(spans):
            np.add.at(counts, indices, 1)
        return dict(zip(self.unique_tokens, counts.tolist(), strict=True))


class Preprocessor:
    """Load from the token cache, tokenizing each file group at most once, on a cache miss."""

    def __init__(self, source: Source, config: DataConfig, exit_stack: ExitStack) -> None:
        self._source = source
        self._config = config
        self._exit_stack = exit_stack
        self._streams: dict[str, TokenStream] = {}

    def load_vocabulary(self) -> Vocabulary:
        def build_word_list() -> list[str]:
            stream, spans = self._get_stream_and_spans("train")
            return Vocabulary.from_counts(stream.count_tokens(spans), self._config).words

        # Not in `load_split`: an existing run must get the tokens that it was trained on.
        validate_source_encoding(self._source, self._config)
        limits = self._config.min_freq, self._config.max_vocab
        key = compute_digest(self._compute_cache_key("train"), limits)
        return Vocabulary(get_or_compute_cached(key, build_word_list))

    def load_split(self, split: str, vocabulary: Vocabulary) -> tuple[TokenIds, SplitSummary]:
        key = compute_digest(self._compute_cache_key(split), vocabulary.fingerprint)
        path = get_token_cache_directory() / f"{key}.ids"

        def is_intact(summary: SplitSummary) -> bool:
            return compute_file_digest(path) == summary["fingerprint"]

        encode_split = partial(self._encode_split, split, vocabulary, path)
        summary = get_or_compute_cached(key, encode_split, is_intact)
        return np.memmap(path, ID_DTYPE, mode="r"), summary

    def _encode_split(self, split: str, vocabulary: Vocabulary, path: Path) -> SplitSummary:
        stream, spans = self._get_stream_and_spans(split)
        id_by_index = vocabulary.encode(stream.unique_tokens)
        hasher, non_word_count, unknown_count = hashlib.sha256(), 0, 0
        with open_atomic(path) as file:
            for indices in stream.iter_chunks(spans):
                ids = id_by_index.take(indices)
                file.write(ids.data)
                hasher.update(ids.data)
                non_word_count += vocabulary.count_non_words(ids)
                unknown_count += int(np.count_nonzero(ids == vocabulary.unknown_id))
        return SplitSummary(
            tokens=sum(map(len, spans)),
            marks=non_word_count,
            unknown=unknown_count,
            fingerprint=hasher.hexdigest(),
            readings=dict(stream.line_mode_counts),
            blocks=len(spans) if split in self._source.derived_splits else 0,
        )

    def _locate_split(self, split: str) -> tuple[str, tuple[str, ...]]:
        """Return the name of the file group containing `split`, and the splits derived from it."""
        derived_splits = self._source.derived_splits
        return ("train", derived_splits) if split in ("train", *derived_splits) else (split, ())

    def _compute_cache_key(self, split: str) -> str:
        group_name, derived_splits = self._locate_split(split)
        digests = self._source.file_groups[group_name].digests
        file_keys = [(is_gzipped(path), digest) for path, digest in digests.items()]
        options = self._config.model_dump(exclude={"source", "min_freq", "max_vocab"})
        return compute_digest(CACHE_VERSION, options, file_keys, derived_splits, split)

    def _get_stream_and_spans(self, split: str) -> tuple[TokenStream, list[range]]:
        group_name, derived_splits = self._locate_split(split)
        files = self._source.file_groups[group_name]
        if group_name not in self._streams:
            # Use the cache directory, because the system's temporary directory may be in RAM.
            directory = get_token_cache_directory()
            directory.mkdir(parents=True, exist_ok=True)
            temporary_file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
            self._exit_stack.enter_context(temporary_file)
            try:
                self._streams[group_name] = TokenStream(files, self._config, temporary_file)
            except EncodingError:
                report_encoding_errors(self._source, self._config)
                raise
        stream = self._streams[group_name]
        if not derived_splits:
            return stream, [range(len(stream))]
        if len(stream) < _MIN_STREAM_TOKENS:
            raise InputError(
                f"{files.path} must have at least {_MIN_STREAM_TOKENS} tokens to hold out "
                f"{' and '.join(derived_splits)} text, got {len(stream)}. Set data.source to a "
                "larger text, ideally 20,000 words or more"
            )
        return stream, _compute_split_spans(stream, derived_splits)[split]


def _compute_split_spans(
    stream: TokenStream, derived_splits: Sequence[str]
) -> dict[str, list[range]]:
    """Return the spans of `stream` for each of `derived_splits`, and the remainder as "train"."""
    spans = {split: _select_blocks(stream, _OFFSET_IN_INTERVAL[split]) for split in derived_splits}
    blocks = [block for split_blocks in spans.values() for block in split_blocks]
    held_out_boundaries = sorted(bound for block in blocks for bound in (block.start, block.stop))
    boundaries = [0, *held_out_boundaries, len(stream)]
    return spans | {"train": list(map(range, boundaries[::2], boundaries[1::2]))}


def _select_blocks(stream: TokenStream, offset: float) -> list[range]:
    """Select one held-out block per interval, starting at the fraction `offset` plus jitter."""
    token_count = min(len(stream) // _HELD_OUT_DIVISOR, _MAX_HELD_OUT_TOKENS)
    block_count = min(
        max(token_count // _TARGET_BLOCK_TOKENS, _MIN_BLOCK_COUNT),
        _MAX_BLOCK_COUNT,
        token_count // _MIN_BLOCK_TOKENS,
    )
    block_length = token_count // block_count
    interval_fraction = (1 - 2 * _MARGIN_FRACTION) / block_count
    blocks = []
    for index in range(block_count):
        position = index + offset + _MAX_JITTER * (index * _GOLDEN_RATIO % 1)
        start = int(len(stream) * (_MARGIN_FRACTION + interval_fraction * position))
        bounds = start, start + block_length
        blocks.append(range(*(_snap_to_line_start(stream, b, block_length // 4) for b in bounds)))
    return blocks


def _snap_to_line_start(stream: TokenStream, position: int, max_distance: int) -> int:
    """Return the nearest line start within `max_distance`, or `position` if there is none."""
    window = range(position - max_distance, position + max_distance)
    starts = window.start + 1 + np.flatnonzero(stream.read_span(window) == EOS_INDEX)
    return int(starts[abs(starts - position).argmin()]) if len(starts) else position
