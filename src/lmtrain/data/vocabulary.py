"""Map tokens to ids: in order of frequency (`Vocabulary`) or first occurrence (`TokenIndexer`)."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import regex
from numpy.typing import NDArray

from lmtrain.config.schema import DataConfig
from lmtrain.data.tokenization import EOS, UNK, Tokens, get_start_token
from lmtrain.utils.files import compute_digest

ID_DTYPE = np.dtype("<i4")
TokenIds = NDArray[np.int32]
_NON_WORD = regex.compile(rf"{EOS}|[\p{{P}}\p{{Sm}}\s]+")


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.ids = {word: index for index, word in enumerate(words)}
        self.unknown_id = self.ids[UNK]

    @classmethod
    def from_counts(cls, token_counts: Mapping[str, int], config: DataConfig) -> Self:
        """Build a vocabulary sorted by descending count. Dropped words count toward `<unk>`."""
        special_tokens = dict.fromkeys((UNK, get_start_token(config)), 0)
        counts = special_tokens | {word: count for word, count in token_counts.items() if count}
        min_freq = _select_min_freq(counts) if config.min_freq == "auto" else config.min_freq
        candidates = (w for w in counts if counts[w] >= min_freq and w not in special_tokens)
        max_word_count = config.max_vocab and config.max_vocab - len(special_tokens)
        words = [*special_tokens, *_sort_by_frequency(candidates, counts)[:max_word_count]]
        counts[UNK] += sum(counts.values()) - sum(map(counts.__getitem__, words))
        return cls(_sort_by_frequency(words, counts))

    def extend_with(self, other: Self, max_size: int | None) -> Self:
        """Return a copy with the new words of `other` appended, while below `max_size` words."""
        new_words = [word for word in other.words if word not in self.ids]
        return type(self)(self.words + new_words[: max_size and max(0, max_size - len(self))])

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def fingerprint(self) -> str:
        return compute_digest(self.words)

    def encode(self, tokens: Sequence[str]) -> TokenIds:
        ids = map(self.ids.get, tokens, itertools.repeat(self.unknown_id))
        return np.fromiter(ids, ID_DTYPE, len(tokens))

    def count_non_words(self, ids: TokenIds) -> int:
        return int(np.count_nonzero(self._non_word_mask.take(ids)))

    def remove_non_words(self, ids: TokenIds) -> TokenIds:
        word_ids: TokenIds = ids[~self._non_word_mask.take(ids)]
        return word_ids

    @cached_property
    def _non_word_mask(self) -> NDArray[np.bool_]:
        """Flag the ids of `<eos>`, punctuation, math symbols and whitespace."""
        return np.array([not w.isalnum() and bool(_NON_WORD.fullmatch(w)) for w in self.words])


def _select_min_freq(counts: Mapping[str, int]) -> int:
    """Resolve `data.min_freq=auto`.

    Singletons are about as frequent as unseen words will be, so 2 teaches the model the `<unk>`
    rate. Return 1 if the text's rare words are already `<unk>`, or if most words are singletons.
    """
    singleton_count = sum(count == 1 for word, count in counts.items() if word not in (UNK, EOS))
    word_count = sum(counts.values()) - counts.get(EOS, 0)
    return 2 if counts[UNK] < singleton_count <= word_count / 2 else 1


def _sort_by_frequency(words: Iterable[str], counts: Mapping[str, int]) -> list[str]:
    """Sort `words` by descending count, breaking ties by code point."""
    return sorted(sorted(words), key=counts.__getitem__, reverse=True)


EOS_INDEX = 0

_SLOT_BITS = 19
_KEY_BYTES = 16
_IS_SPACE_TABLE = bytes(byte < 128 and chr(byte).isspace() for byte in range(256))
# Indexed by token length: bit masks for the token's bytes in each 8-byte half of its key.
_LOW_MASKS, _HIGH_MASKS = (
    np.array([(1 << 8 * min(max(n - offset, 0), 8)) - 1 for n in range(_KEY_BYTES + 1)], np.uint64)
    for offset in (0, 8)
)
_LOW_MULTIPLIER, _HIGH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)


class TokenIndexer:
    """Assign indices to tokens in order of first occurrence.

    A dictionary holds the mapping. A numpy hash table, keyed by UTF-8 bytes, caches it for short
    tokens, which avoids creating and hashing a `str` for most tokens of whitespace-delimited text.
    """

    def __init__(self) -> None:
        self._index_by_token = defaultdict(itertools.count(1).__next__, {EOS: EOS_INDEX})
        self._index_by_slot = np.zeros(1 << _SLOT_BITS, ID_DTYPE)
        self._low_keys, self._high_keys = np.zeros((2, 1 << _SLOT_BITS), np.uint64)

    @property
    def unique_tokens(self) -> list[str]:
        return list(self._index_by_token)

    def index_tokens(self, tokens: Tokens) -> TokenIds:
        return self._index_string(tokens) if isinstance(tokens, str) else self._index_list(tokens)

    def _index_list(self, tokens: list[str]) -> TokenIds:
        return np.fromiter(map(self._index_by_token.__getitem__, tokens), ID_DTYPE, len(tokens))

    def _index_string(self, text: str) -> TokenIds:
        buffer = b"".join((b" ", text.encode(), b" " * _KEY_BYTES))
        is_space = np.frombuffer(buffer.translate(_IS_SPACE_TABLE), bool)
        boundaries = np.flatnonzero(is_space[1:] != is_space[:-1]) + 1
        starts, ends = boundaries[::2].copy(), boundaries[1::2]
        lengths = np.minimum(ends - starts, _KEY_BYTES)
        uint64_by_offset = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
        # Text contains no NUL bytes, so the zero-padded key of a short token is unique.
        low = uint64_by_offset[starts] & _LOW_MASKS.take(lengths)
        high = uint64_by_offset[8:][starts] & _HIGH_MASKS.take(lengths)
        hashes = low * _LOW_MULTIPLIER + high * _HIGH_MULTIPLIER
        slots = (hashes >> (64 - _SLOT_BITS)).view(np.int64)
        indices: TokenIds = self._index_by_slot.take(slots)
        is_hit = (self._low_keys.take(indices) == low) & (self._high_keys.take(indices) == high)

        misses = np.flatnonzero(~is_hit)
        spans = zip(starts[misses].tolist(), ends[misses].tolist(), strict=True)
        missed_text = b" ".join([buffer[start:end] for start, end in spans]).decode()
        missed_tokens = missed_text.split()
        if " ".join(missed_tokens) != missed_text:  # contains non-ASCII whitespace
            return self._index_list(text.split())
        indices[misses] = self._index_list(missed_tokens)
        cacheable = misses[(lengths[misses] < _KEY_BYTES) & (indices[misses] < len(self._low_keys))]
        self._low_keys[indices[cacheable]] = low[cacheable]
        self._high_keys[indices[cacheable]] = high[cacheable]
        self._index_by_slot[slots[cacheable]] = indices[cacheable]
        return indices
