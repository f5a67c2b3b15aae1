"""Tokenize user text for a trained model, with character offsets, and detokenize its output."""

import re
from functools import lru_cache

import regex

from lmtrain.config.schema import DataConfig
from lmtrain.data.tokenization import (
    EOS,
    FULLWIDTH_PUNCTUATION,
    UNK,
    UNSPACED_SCRIPTS,
    get_start_token,
    normalize_case,
    normalize_unicode,
    remove_invisible_characters,
    to_token_list,
    tokenize_text,
)
from lmtrain.data.vocabulary import Vocabulary
from lmtrain.utils.files import validate_text_length

# (token, start offset, end offset), with character offsets into the user's text.
TokenSpan = tuple[str, int, int]

# WikiText's tokens for punctuation inside a word or a number.
_INFIX_TOKENS = {infix: f"@{infix}@" for infix in "-,."}
_LRU_CACHE_SIZE = 1 << 16

_FIELD_OR_NEWLINE = re.compile(r"(\S+)(?=([^\S\n]*\n)?)|\n")
_SPACED_PUNCTUATION = re.compile(r" [,.()] ")
_GRAPHEME_WITH_COMBINING_MARKS = regex.compile(r"\X(?:\p{Cf}+\p{M}+)*")
_SOURCE_PATTERN_BY_TOKEN = {" ": regex.compile(r"\s+"), EOS: regex.compile(rf"\n|{EOS}")}


class UserTextTokenizer:
    """Tokenize raw text to match the corpus that a model was trained on."""

    def __init__(self, config: DataConfig, vocabulary: Vocabulary) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self.start_id = vocabulary.ids[get_start_token(config)]
        self._splitter = _FieldSplitter(vocabulary) if config.tokenizer == "whitespace" else None
        self._get_normalized_length = lru_cache(_LRU_CACHE_SIZE)(
            lambda text: len(self._normalize_text(text))
        )

    def __reduce__(self) -> tuple[type, tuple[DataConfig, Vocabulary]]:
        """Omit the LRU caches, which cannot be pickled."""
        return UserTextTokenizer, (self.config, self.vocabulary)

    def tokenize_line(self, text: str) -> list[TokenSpan]:
        spans = self.tokenize_prompt(text.rstrip())
        return [*spans, (EOS, len(text), len(text))] if self.config.eos else spans

    def tokenize_prompt(self, text: str) -> list[TokenSpan]:
        validate_text_length(len(text), "the prompt")
        normalized = self._normalize_text(text)
        spans = self._tokenize_with_offsets(normalized)
        if spans and spans[0][0] == " ":  # no training line starts with a space token
            del spans[0]
        if text.isascii() and len(normalized) == len(text):
            return spans
        starts, ends = self._compute_source_offsets(text, len(normalized))
        return [(token, starts[start], ends[end - 1]) for token, start, end in spans]

    def tokenize_chunk(self, chunk: str) -> list[str]:
        """Tokenize one chunk produced by `read_chunks`."""
        if self._splitter is None:
            return to_token_list(tokenize_text(chunk, self.config))
        text = normalize_case(chunk, self.config)
        return [token for token, _, _ in self._split_fields(self._splitter, text, ends_line=False)]

    def _normalize_text(self, text: str) -> str:
        """Apply the tokenizer's character changes, so that tokens are substrings of the result."""
        if self.config.normalize:
            text = normalize_unicode(remove_invisible_characters(text))
        text = normalize_case(text, self.config)
        if self.config.tokenizer == "basic_english":
            text = text.replace('"', "").replace("<br />", " " * len("<br />"))
        return text

    def _compute_source_offsets(
        self, text: str, normalized_length: int
    ) -> tuple[list[int], list[int]]:
        """Return the start and end offsets in `text` of each character of its normalized form."""
        starts, ends = list[int](), list[int]()
        for grapheme in _GRAPHEME_WITH_COMBINING_MARKS.finditer(text):
            length = self._get_normalized_length(grapheme[0])
            starts += [grapheme.start()] * length
            ends += [grapheme.end()] * length
        padding = [len(text)] * (normalized_length - len(starts))
        return starts + padding, ends + padding

    def _tokenize_with_offsets(self, text: str) -> list[TokenSpan]:
        if self._splitter:
            return self._split_fields(self._splitter, text, ends_line=True)
        spans, end = [], 0
        for token in to_token_list(tokenize_text(text, self.config)):
            start, end = _find_token_offsets(token, text, end)
            spans.append((token, start, end))
        return spans

    def _split_fields(
        self, splitter: "_FieldSplitter", text: str, ends_line: bool
    ) -> list[TokenSpan]:
        """Tokenize `text` with `splitter`. If `ends_line`, its end counts as the end of a line."""
        spans: list[TokenSpan] = []
        text_end = len(text.rstrip()) if ends_line else -1
        for match in _FIELD_OR_NEWLINE.finditer(text):
            (field, newline), (offset, field_end) = match.groups(), match.span()
            if field in self.vocabulary.ids and field[-1] != ".":
                spans.append((field, offset, field_end))
            elif field:
                is_last = bool(newline or field_end == text_end)
                parts = splitter.split_field(field, is_last and not _is_pretokenized(text, offset))
                spans += [(token, offset + start, offset + end) for token, start, end in parts]
            elif self.config.eos:
                spans.append((EOS, offset, field_end))
        return spans


def _is_pretokenized(text: str, offset: int) -> bool:
    """Return whether the line has space-delimited punctuation before `offset`."""
    return bool(_SPACED_PUNCTUATION.search(text, text.rfind("\n", 0, offset) + 1, offset))


def _find_token_offsets(token: str, text: str, search_start: int) -> tuple[int, int]:
    pattern = _SOURCE_PATTERN_BY_TOKEN.get(token)
    match = pattern.search(text, search_start) if pattern else None
    if match:
        return match.span()
    start = text.index(token, search_start)
    return start, start + len(token)


_ASCII_QUOTE_TABLE = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_FREQUENT_WORD_COUNT = 5000
_MAX_FIELD_PARTS = 32
_WORD_WITH_PUNCTUATION = regex.compile(r"\p{L}+[,;?!]")
_NUMBER = regex.compile(r"\d+(?:[.,]\d+)*")
_FIELD_PART = regex.compile(r"</?\w+>|[\p{L}\p{N}\p{M}\p{Cf}]+|\.\.\.|--+|\X")
_CLITIC = regex.compile(r"(?i)(?<=\w)(?:n['\u2019]t|['\u2019]\p{L}+)$")


class _FieldSplitter:
    """Split whitespace-delimited fields by the conventions of a pretokenized corpus.

    The conventions are inferred from the vocabulary. Ids are sorted by descending frequency, so of
    two tokens the one with the smaller id is the more frequent.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.ids
        words = vocabulary.words[:_FREQUENT_WORD_COUNT]
        max_outliers = len(words) / 200
        punctuated_count = sum(bool(_WORD_WITH_PUNCTUATION.fullmatch(word)) for word in words)
        self._splits_punctuation = punctuated_count <= max_outliers
        self._is_lowercase = sum(w != w.lower() for w in words if w != "N") <= max_outliers
        self._maps_numbers_to_n = "N" in self._ids and not any(word.isdigit() for word in words)
        self._split_unknown_cached = lru_cache(_LRU_CACHE_SIZE)(self._split_unknown)

    def split_field(self, field: str, ends_raw_line: bool) -> list[TokenSpan]:
        """Split `field` into tokens. `ends_raw_line` means it ends a line of untokenized text."""
        if field not in self._ids:
            return self._split_unknown_cached(field)
        stem = field[:-1]
        # Split the period off in "I said no.", although the abbreviation "no." is a known token.
        if (
            ends_raw_line
            and field[-1] == "."
            and self._splits_punctuation
            and "." in self._ids
            and stem.isalpha()
            and self._ids.get(stem, len(self._ids)) < self._ids[field]
        ):
            return [(stem, 0, len(stem)), (".", len(stem), len(field))]
        return [(field, 0, len(field))]

    def _split_unknown(self, field: str) -> list[TokenSpan]:
        parts = [match.span() for match in _FIELD_PART.finditer(field)]
        if self._find_token(field) or not self._splits_punctuation or len(parts) > _MAX_FIELD_PARTS:
            return [self._build_span(field, 0, len(field))]
        alphanumeric_parts = [part for part in parts if any(map(str.isalnum, field[slice(*part)]))]
        if not alphanumeric_parts:
            return [self._build_span(field, *part) for part in parts]
        start, end = alphanumeric_parts[0][0], alphanumeric_parts[-1][1]
        if field[end : end + 2].rstrip(",;:)") == "." and self._is_abbreviation(field[start:end]):
            end += 1
        return [
            *(self._build_span(field, *part) for part in parts if part[1] <= start),
            *self._split_word(field, start, end),
            *(self._build_span(field, *part) for part in parts if part[0] >= end),
        ]

    def _is_abbreviation(self, stem: str) -> bool:
        """Return whether `stem` is more frequent with a trailing period than without."""
        stem_id, dotted_id = (self._ids.get(self._find_token(w) or "") for w in (stem, f"{stem}."))
        return dotted_id is not None and (stem_id is None or dotted_id < stem_id)

    def _split_word(self, field: str, start: int, end: int) -> list[TokenSpan]:
        """Split `field[start:end]`, which excludes outer punctuation, at clitics and infixes."""
        word = field[start:end]
        if self._find_token(word):
            return [self._build_span(field, start, end)]
        for clitic in _CLITIC.finditer(word, overlapped=True):
            if self._find_token(clitic[0]):
                stem_end = start + clitic.start()
                stem_spans = self._split_word(field, start, stem_end)
                return [*stem_spans, self._build_span(field, stem_end, end)]
        for part in _FIELD_PART.finditer(field, start, end):
            is_inner = start < part.start() and part.end() < end
            token = self._find_infix_token(field, part) if is_inner else None
            if token:
                left_spans = self._split_word(field, start, part.start())
                right_spans = self._split_word(field, part.end(), end)
                return [*left_spans, (token, *part.span()), *right_spans]
        return [self._build_span(field, start, end)]

    def _find_infix_token(self, field: str, part: regex.Match[str]) -> str | None:
        """Return the token for an inner `part`, or None if the corpus does not split there."""
        infix = part[0]
        is_in_number = infix in ",." and (field[part.start() - 1] + field[part.end()]).isdigit()
        if (infix == "-" or is_in_number) and _INFIX_TOKENS.get(infix) in self._ids:
            return _INFIX_TOKENS[infix]
        is_part_of_word = infix in "-." or is_in_number or any(map(str.isalnum, infix))
        return None if is_part_of_word else self._find_token(infix)

    def _build_span(self, field: str, start: int, end: int) -> TokenSpan:
        return self._find_token(field[start:end]) or UNK, start, end

    def _find_token(self, text: str) -> str | None:
        """Return the most frequent vocabulary token among the spelling variants of `text`."""
        normalized = normalize_unicode(remove_invisible_characters(text))
        variants = [text, normalized, normalized.translate(_ASCII_QUOTE_TABLE)]
        if self._is_lowercase:
            variants.append(variants[-1].lower())
        if self._maps_numbers_to_n and _NUMBER.fullmatch(text):
            variants.append("N")
        return min(self._ids.keys() & variants, key=self._ids.__getitem__, default=None)


_NO_SPACE_BEFORE = regex.compile(r"(?i)[.,;:!?%\u2026\p{Pe}\p{Pf}]+|'(?:s|t|d|m|re|ve|ll)|n't|''")
_NO_SPACE_AFTER = regex.compile(r"[\p{Ps}\p{Pi}$\xa3\xa5\xbf\xa1]+|``")
_NO_SPACE_AROUND = regex.compile(r"[/\u2014]+")
_HYPHENS = regex.compile(r"-+")
_CLOCK_TIME = r"\d : \d\d$"
# Matches the last three tokens, joined by spaces, if the tokenizer split them from one word.
_SPLIT_WORD_PATTERN_BY_TOKENIZER = {
    "whitespace": regex.compile(rf"{_CLOCK_TIME}| \p{{L}} '\p{{L}}+$"),
    "basic_english": regex.compile(r"(?: ' (?:s|t|d|m|re|ve|ll)|\d \. \d+|\d , \d{3})$"),
    "words": regex.compile(_CLOCK_TIME),
}
_UNSPACED_OR_FULLWIDTH = regex.compile(f"{UNSPACED_SCRIPTS}|{FULLWIDTH_PUNCTUATION}")
# The German closing quote is the same character as the English opening quote.
_GERMAN_OPENING_QUOTE, _GERMAN_CLOSING_QUOTE = "\u201e", "\u201c"
_SYMMETRIC_DELIMITERS = ('"', "_")
_TEXT_BY_TOKEN = {"``": '"', "''": '"', EOS: "\n"} | {v: k for k, v in _INFIX_TOKENS.items()}


class Detokenizer:
    """Convert tokens to conventionally spaced text, one token at a time."""

    def __init__(self, tokenizer_name: str) -> None:
        self._tokenizer_name = tokenizer_name
        self._previous_tokens = (EOS, EOS)
        self._omit_next_space = True
        self._open_delimiters: set[str] = set()

    def consume_prompt(self, prompt: str, tokens: list[str]) -> None:
        """Update the spacing state so that the output continues `prompt`, made of `tokens`."""
        for token in tokens:
            self.decode_token(token)
        self._omit_next_space |= bool(regex.search(r"(?:\s|\w-)\Z", prompt[-2:]))

    def decode_token(self, token: str) -> str:
        """Return the text of `token`, with a leading space if one is needed."""
        if self._tokenizer_name == "characters":
            return "\n" if token == EOS else token
        attaches_left, attaches_right = self._resolve_attachment(token)
        omit_space = attaches_left or self._omit_next_space or self._completes_split_word(token)
        self._previous_tokens = self._previous_tokens[-1], token
        self._omit_next_space = attaches_right
        return ("" if omit_space else " ") + _TEXT_BY_TOKEN.get(token, token)

    def _completes_split_word(self, token: str) -> bool:
        pattern = _SPLIT_WORD_PATTERN_BY_TOKENIZER[self._tokenizer_name]
        return bool(pattern.search(" ".join((*self._previous_tokens, token))))

    def _resolve_attachment(self, token: str) -> tuple[bool, bool]:
        """Return whether `token` attaches to its (left, right) neighbor; track open delimiters."""
        open_delimiters = self._open_delimiters
        if token == EOS:
            open_delimiters.clear()
            return True, True
        if token in _SYMMETRIC_DELIMITERS:
            open_delimiters ^= {token}
            return token not in open_delimiters, token in open_delimiters
        if token == "'":
            # Only basic_english emits a word-internal apostrophe as a separate token.
            previous_character = self._previous_tokens[-1][-1]
            is_apostrophe = previous_character == "s" or (
                previous_character.isalnum() and self._tokenizer_name == "basic_english"
            )
            if is_apostrophe or token in open_delimiters:
                open_delimiters.discard(token)
                return True, False
            open_delimiters.add(token)
            return False, True
        is_opening = token == _GERMAN_OPENING_QUOTE
        is_closing = token == _GERMAN_CLOSING_QUOTE and _GERMAN_OPENING_QUOTE in open_delimiters
        if is_opening or is_closing:
            open_delimiters ^= {_GERMAN_OPENING_QUOTE}
            return is_closing, is_opening
        if token in _INFIX_TOKENS.values() or _NO_SPACE_AROUND.fullmatch(token):
            return True, True
        # The other tokenizers keep hyphens inside words, so their "-" token is a spaced dash.
        if self._tokenizer_name == "words" and (
            _HYPHENS.fullmatch(token) or _UNSPACED_OR_FULLWIDTH.match(token)
        ):
            return True, True
        return bool(_NO_SPACE_BEFORE.fullmatch(token)), bool(_NO_SPACE_AFTER.fullmatch(token))
