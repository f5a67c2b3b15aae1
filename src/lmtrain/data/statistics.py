"""Compute and format corpus statistics, and detect n-gram overlap with the training text.

A run stores a bottom-k sketch: the k smallest hashes of the training text's n-grams,
ignoring `<eos>` and punctuation. Another text's n-grams with hashes in the same range are an
unbiased sample of that text, and each is in the sketch if the model was trained on it. A
sketch and the vocabulary reveal much of the text, so no checkpoint may hold one.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from lmtrain.data.corpus import Corpus, Split
from lmtrain.data.datasets import HELD_OUT_SPLITS, TEXT_SPLIT
from lmtrain.data.preprocessing import CACHE_VERSION
from lmtrain.data.tokenization import LineMode
from lmtrain.data.vocabulary import TokenIds
from lmtrain.errors import InputError
from lmtrain.utils.files import compute_digest, get_or_compute_cached

Hashes = NDArray[np.uint64]
Sketch = list[int]
TokenFilter = Callable[[TokenIds], TokenIds]

MAX_REPEAT_RATE = 0.2
_MAX_HELD_OUT_SAMPLE_TOKENS = 1 << 20
_HASH_CHUNK_TOKENS = 1 << 14
_PREFIX_BITS = 23
_SENTINEL_HASH = np.uint64(2**64 - 1)
# Odd multipliers. Changing them invalidates the sketches stored in run directories.
_HASH_MULTIPLIERS = np.random.RandomState(0).randint(0, 1 << 63, 8, np.uint64) * np.uint64(2) + 1
_SKETCH_SIZE = 1 << 14
_SKETCH_MERGE_CHUNKS = 64
_MIN_SKETCH_SAMPLES = 8

_MAX_LISTED_PATHS = 5
_LINE_MODE_DESCRIPTIONS = {
    "paragraphs": "by paragraph, as hard-wrapped prose",
    "sentences": "line by line, with one <eos> per non-blank line",
}


class TrainingSketches(TypedDict):
    """The sketches of a model's training text, and of its pretrained models'."""

    by_vocab_size: dict[int, Sketch]
    """Each hashes the ids of a prefix of the vocabulary, which fine-tuning extends."""
    is_complete: bool
    """False if a pretrained model's sketches were not found."""
    repeat_rates: dict[str, float]
    """The repeat rate of each of the model's held-out splits, by `get_rate_key`."""


def compute_corpus_statistics(corpus: Corpus) -> dict[str, object]:
    splits = corpus.splits.items()
    return {
        "vocab_size": len(corpus.vocabulary),
        "tokens": {name: len(split) for name, split in splits},
        "unknown_rate": {name: split.unknown_rate for name, split in splits},
        "repeat_rate": compute_repeat_rates(corpus),
        "cut_blocks": {name: split.summary["blocks"] for name, split in splits},
        "lines": _count_line_modes(corpus) if corpus.config.eos else {},
    }


def format_corpus_statistics(corpus: Corpus) -> str:
    vocabulary_row = f"vocabulary {len(corpus.vocabulary):>11,} words"
    split_rows = [
        f"{name:<10} {len(split):>11,} tokens {split.unknown_rate:>7.2%} unknown"
        for name, split in corpus.splits.items()
    ]
    return "\n".join([vocabulary_row, *split_rows, describe_repeat_rates(corpus)])


def describe_preprocessing(corpus: Corpus) -> list[str]:
    """Return one message per automatic decision: skipped files, line modes and split selection."""
    source = corpus.source
    messages = [
        f"Skipped {_format_paths(paths)}: {reason}."
        for reason, paths in source.skipped_paths.items()
    ]
    messages += [
        f"Read {file_count:,} file{'s' * (file_count > 1)} {_LINE_MODE_DESCRIPTIONS[line_mode]} "
        f"(data.lines={line_mode})."
        for line_mode, file_count in _count_line_modes(corpus).items()
        if corpus.config.eos and line_mode in _LINE_MODE_DESCRIPTIONS
    ]
    groups = source.file_groups
    messages += [
        f"The {name} split is {files.path}."
        for name, files in groups.items()
        if name != "train" and (source.derived_splits or groups.get("train", files).path.is_dir())
    ]
    return messages + [
        f"Held out the {name} split from the text: {len(split):,} tokens in "
        f"{split.summary['blocks']} blocks distributed across it."
        for name, split in corpus.splits.items()
        if split.summary["blocks"]
    ]


def describe_repeat_rates(corpus: Corpus) -> str:
    rates = compute_repeat_rates(corpus)
    percentages = " and ".join(f"{rate:.1%} of {name}" for name, rate in rates.items())
    ngrams = f"{_get_ngram_length(corpus)}-grams"
    message = f"{percentages} tokens are in {ngrams} that also occur in an earlier split."
    if max(rates.values()) > MAX_REPEAT_RATE:
        return f"Warning: {message} A model can memorize them, which lowers its perplexity."
    return message


def _count_line_modes(corpus: Corpus) -> Counter[LineMode]:
    summaries = [split.summary for split in corpus.splits.values()]
    # A derived split repeats the counts of the training files.
    summaries = [summary for summary in summaries if not summary["blocks"]] or summaries[:1]
    return sum((Counter(summary["readings"]) for summary in summaries), Counter())


def _format_paths(paths: list[Path]) -> str:
    names = ", ".join(path.name for path in paths[:_MAX_LISTED_PATHS])
    omitted_count = len(paths) - _MAX_LISTED_PATHS
    return f"{names} and {omitted_count:,} more" if omitted_count > 0 else names


def compute_repeat_rates(corpus: Corpus) -> dict[str, float]:
    """Return, per held-out split, the fraction of tokens covered by an earlier split's n-gram.

    The validation split selects the model, so it precedes the test split as the training one does.
    """
    fingerprints = corpus.vocabulary.fingerprint, corpus.fingerprints
    key = compute_digest(CACHE_VERSION, "repeats", _get_ngram_length(corpus), fingerprints)
    return get_or_compute_cached(key, lambda: _measure_repeat_rates(corpus))


def _measure_repeat_rates(corpus: Corpus) -> dict[str, float]:
    ngram_length = _get_ngram_length(corpus)
    hashes_by_split = {
        name: _hash_held_out_ngrams(corpus.splits[name], ngram_length) for name in HELD_OUT_SPLITS
    }
    held_out_hashes = np.sort(np.concatenate(list(hashes_by_split.values())))
    is_in_train = np.zeros(len(held_out_hashes), bool)
    prefix_filter = np.zeros(1 << _PREFIX_BITS, bool)
    prefix_filter[_get_prefixes(held_out_hashes)] = True
    for hashes in _iter_training_hashes(corpus):
        is_in_train[_find_matches(hashes, held_out_hashes, prefix_filter)[1]] = True

    earlier_hashes, rates = held_out_hashes[is_in_train], {}
    prefix_filter[:] = False
    for name, hashes in hashes_by_split.items():
        earlier_hashes.sort()
        prefix_filter[_get_prefixes(earlier_hashes)] = True
        starts = np.sort(_find_matches(hashes, earlier_hashes, prefix_filter)[0])
        earlier_hashes = np.append(earlier_hashes, hashes[hashes != _SENTINEL_HASH])
        token_count = min(len(corpus.splits[name]), _MAX_HELD_OUT_SAMPLE_TOKENS)
        covered_count = int(np.diff(starts, append=token_count).clip(max=ngram_length).sum())
        rates[name] = covered_count / token_count
    return rates


def _find_matches(
    hashes: Hashes, sorted_hashes: Hashes, prefix_filter: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices of the common values in `hashes` and in `sorted_hashes`.

    `prefix_filter` is True at each prefix of `sorted_hashes`, which avoids most binary searches.
    """
    candidates = np.flatnonzero(prefix_filter.take(_get_prefixes(hashes)))
    indices = sorted_hashes.searchsorted(hashes[candidates]).clip(max=len(sorted_hashes) - 1)
    is_match = sorted_hashes[indices] == hashes[candidates]
    return candidates[is_match], indices[is_match]


def _get_prefixes(hashes: Hashes) -> NDArray[np.int64]:
    return (hashes >> np.uint64(64 - _PREFIX_BITS)).view(np.int64)


def compute_training_sketch(corpus: Corpus, previous_sketch: Sketch) -> Sketch:
    def compute_smallest_hashes() -> Sketch:
        smallest, pending, threshold = np.zeros(0, np.uint64), [], _SENTINEL_HASH
        for hashes in _iter_training_hashes(corpus, corpus.vocabulary.remove_non_words):
            pending.append(hashes[hashes < threshold])
            if len(pending) == _SKETCH_MERGE_CHUNKS:
                smallest = np.unique(np.concatenate([smallest, *pending]))[:_SKETCH_SIZE]
                pending = []
                threshold = smallest[-1] if len(smallest) == _SKETCH_SIZE else _SENTINEL_HASH
        return list(np.unique(np.concatenate([smallest, *pending]))[:_SKETCH_SIZE].tolist())

    fingerprints = corpus.vocabulary.fingerprint, corpus.fingerprints["train"]
    ngram_length = _get_ngram_length(corpus)
    key = compute_digest(CACHE_VERSION, "sketch", _SKETCH_SIZE, ngram_length, fingerprints)
    sketch = get_or_compute_cached(key, compute_smallest_hashes)
    return sorted({*sketch, *previous_sketch})[:_SKETCH_SIZE]


def add_training_sketch(corpus: Corpus, sketches: TrainingSketches) -> TrainingSketches:
    by_vocab_size, vocab_size = dict(sketches["by_vocab_size"]), len(corpus.vocabulary)
    by_vocab_size[vocab_size] = compute_training_sketch(corpus, by_vocab_size.get(vocab_size, []))
    rates = dict(sketches["repeat_rates"])
    for name, rate in compute_repeat_rates(corpus).items():
        split = corpus.splits[name]
        rates[get_rate_key(split)] = max(rate, find_repeat_rate(corpus, split, sketches) or 0.0)
    return sketches | {"by_vocab_size": by_vocab_size, "repeat_rates": rates}


def find_repeat_rate(
    corpus: Corpus, split: Split, sketches: TrainingSketches | None
) -> float | None:
    """Return the rate that a run measured for `split`, or else an estimate, if one is possible."""
    if sketches and get_rate_key(split) in sketches["repeat_rates"]:
        return sketches["repeat_rates"][get_rate_key(split)]
    rates = _estimate_overlap_rates(corpus, split, sketches)
    return max((rate for rate in rates if rate is not None), default=None)


def get_rate_key(split: Split) -> str:
    return f"{split.name} {split.fingerprint}"


def _estimate_overlap_rates(
    corpus: Corpus, split: Split, sketches: TrainingSketches | None
) -> list[float | None]:
    return [
        _estimate_overlap_rate(corpus, _restrict_vocabulary(split, size), sketch)
        for size, sketch in (sketches["by_vocab_size"].items() if sketches else ())
    ]


def check_training_overlap(
    corpus: Corpus,
    vocab_size: int,
    fingerprints: dict[str, str],
    sketches: TrainingSketches | None,
    checkpoint_path: Path | None,
) -> list[str]:
    """Compare the held-out splits with a checkpoint's `sketches`, and return warnings.

    Overlap raises `InputError` for a derived split, and is a warning for files the user supplied.
    A split is not checked if, in the checkpoint's `vocab_size` words, it matches `fingerprints`.
    """
    warnings = []
    for name, split in corpus.splits.items():
        if name == "train":
            continue
        ids = _restrict_vocabulary(split, vocab_size).ids
        if hashlib.sha256(ids.data).hexdigest() == fingerprints.get(name):
            continue
        label = corpus.config.source if name == TEXT_SPLIT else f"the {name} split"
        overlap_rates = _estimate_overlap_rates(corpus, split, sketches)
        overlap_rate = max(filter(None, overlap_rates), default=0.0)
        is_derived = split.summary["blocks"] > 0
        message = (
            f"{checkpoint_path} was trained on about {overlap_rate:.0%} of {label}, so its "
            "perplexity on that text is misleadingly low."
        )
        if overlap_rate > MAX_REPEAT_RATE and is_derived:
            raise InputError(
                f"{message} The maximum overlap is {MAX_REPEAT_RATE:.0%}. Any change to the "
                "text, such as a new file in its directory, moves the split boundaries. Set "
                "data.source to the run's original text, or to a directory whose valid.txt and "
                "test.txt the model was not trained on"
            )
        if overlap_rate > MAX_REPEAT_RATE:
            warnings.append(f"Warning: {message}")
        elif is_derived and (reason := _explain_unchecked_overlap(sketches, overlap_rates)):
            warnings.append(
                f"Warning: cannot check whether {checkpoint_path} was trained on {label}: "
                f"{reason}. If it was, its perplexity on that text is misleadingly low."
            )
    return warnings


def _explain_unchecked_overlap(
    sketches: TrainingSketches | None, overlap_rates: list[float | None]
) -> str | None:
    if sketches is None:
        return "its run's sketch.bin was not found"
    if not sketches["is_complete"]:
        return "the sketch.bin of the model that it was fine-tuned from was not found"
    return "the split is too short" if None in overlap_rates else None


def _restrict_vocabulary(split: Split, vocab_size: int) -> Split:
    """Return `split` as the first `vocab_size` words of its vocabulary would encode it."""
    return replace(split, ids=np.where(split.ids < vocab_size, split.ids, split.unknown_id))


def _estimate_overlap_rate(corpus: Corpus, split: Split, sketch: Sketch) -> float | None:
    """Estimate the fraction of `split`'s n-grams that were trained on, given enough samples."""
    is_full = len(sketch) == _SKETCH_SIZE
    threshold = np.uint64(sketch[-1]) + np.uint64(1) if is_full else _SENTINEL_HASH
    ngram_length = _get_ngram_length(corpus)
    hashes = _hash_held_out_ngrams(split, ngram_length, corpus.vocabulary.remove_non_words)
    sample = hashes[hashes < threshold]
    if len(sample) < _MIN_SKETCH_SAMPLES:
        return None
    return float(np.isin(sample, np.array(sketch, np.uint64)).mean())


def _get_ngram_length(corpus: Corpus) -> int:
    # Shorter n-grams recur by chance, in common phrases.
    return 64 if corpus.config.tokenizer == "characters" else 8


def _iter_training_hashes(
    corpus: Corpus, token_filter: TokenFilter = np.asarray
) -> Iterator[Hashes]:
    ids, ngram_length = corpus.splits["train"].ids, _get_ngram_length(corpus)
    for start in range(0, len(ids), _HASH_CHUNK_TOKENS):
        chunk = ids[start : start + _HASH_CHUNK_TOKENS + ngram_length - 1]
        yield _hash_ngrams(token_filter(chunk), ngram_length)


def _hash_held_out_ngrams(
    split: Split, ngram_length: int, token_filter: TokenFilter = np.asarray
) -> Hashes:
    """Hash `split`'s n-grams. Those over 25% `<unk>` are uninformative and get `_SENTINEL_HASH`."""
    ids = token_filter(split.ids[:_MAX_HELD_OUT_SAMPLE_TOKENS])
    hashes = _hash_ngrams(ids, ngram_length)
    cumulative_counts = np.append(np.int32(0), np.cumsum(ids == split.unknown_id, dtype=np.int32))
    unknown_counts = cumulative_counts[ngram_length:] - cumulative_counts[:-ngram_length]
    hashes[unknown_counts > ngram_length // 4] = _SENTINEL_HASH
    return hashes


def _hash_ngrams(ids: TokenIds, ngram_length: int) -> Hashes:
    """Hash each n-gram from the hashes of its halves. `ngram_length` must be a power of two."""
    hashes = np.asarray(ids).astype(np.uint64)
    for level in range(ngram_length.bit_length() - 1):
        half_length = 1 << level
        hashes = hashes[:-half_length] * _HASH_MULTIPLIERS[level] + hashes[half_length:]
    hashes *= _HASH_MULTIPLIERS[-1]  # mixes the last token into the high bits
    return hashes
