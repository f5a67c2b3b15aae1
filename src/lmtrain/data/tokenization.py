"""Convert text to tokens: normalize Unicode, resolve line breaks, and tokenize files in chunks."""

import codecs
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

import regex

from lmtrain.config.registries import TOKENIZERS
from lmtrain.config.schema import DataConfig
from lmtrain.errors import InputError
from lmtrain.utils.decoding import EncodingError
from lmtrain.utils.files import read_text

LineMode = Literal["verbatim", "sentences", "paragraphs"]
# A str represents its `split()`, which lets `TokenIndexer` avoid building the list.
Tokens = list[str] | str

EOS = "<eos>"
UNK = "<unk>"
# Scripts written without spaces. Line_Break=SA covers Thai, Lao, Khmer, Burmese and related ones.
UNSPACED_SCRIPTS = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=SA}]"
FULLWIDTH_PUNCTUATION = r"[\u3001-\u303f\uff01-\uff65]"
# Represents a line break that produces no <eos>. Decoded text contains no carriage returns.
_SOFT_BREAK = "\r"

# Unicode normalization

_CONTROL_CHARACTERS = [*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0)]
_BIDI_CONTROLS = [0x061C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SOFT_HYPHEN, _ZERO_WIDTH_SPACE, _WORD_JOINER, _BOM = 0x00AD, 0x200B, 0x2060, 0xFEFF
_INVISIBLE_REPLACEMENTS = (
    dict.fromkeys(map(chr, [*_CONTROL_CHARACTERS, _ZERO_WIDTH_SPACE]), " ")
    | dict.fromkeys(map(chr, [*_BIDI_CONTROLS, _SOFT_HYPHEN, _WORD_JOINER, _BOM]), "")
    | {"\x85": "\n", "\u2028": "\n", "\u2029": "\n\n"}
)
_INVISIBLE_CHARACTER = re.compile(f"[{''.join(_INVISIBLE_REPLACEMENTS)}]")
_CURLY_APOSTROPHE = regex.compile(r"\u2019(?<=\w\u2019)(?=\w)")


def remove_invisible_characters(text: str) -> str:
    """Delete invisible characters or replace them with whitespace. Safe on arbitrary chunks."""
    return _INVISIBLE_CHARACTER.sub(lambda match: _INVISIBLE_REPLACEMENTS[match[0]], text)


def normalize_unicode(text: str) -> str:
    """Apply NFC, and replace a curly apostrophe inside a word with the ASCII one."""
    return _CURLY_APOSTROPHE.sub("'", unicodedata.normalize("NFC", text))


# Line modes

_SAMPLE_LINE_COUNT = 10_000
_MIN_WRAP_WIDTH, _MAX_WRAP_WIDTH = 15, 200
_MAX_WRAPPED_WORD_LENGTH = 15
# The wrap width may change between chapters, so it is estimated per window of lines.
_WIDTH_WINDOW_LINES = 50

_CLOSING_PUNCTUATION = r"""[\p{Pe}\p{Pf}\p{Pi}"'_*]"""
_SENTENCE_END = rf"[\p{{Sentence_Terminal}}:\uff1a\u2026]{_CLOSING_PUNCTUATION}*"
_TRAILING_SENTENCE_END = regex.compile(rf"(?r){_SENTENCE_END}$")
_INNER_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}.*\p{L}")
_UNSPACED_CHARACTER = regex.compile(UNSPACED_SCRIPTS)
_NEWLINE_AND_WHITESPACE = re.compile(r"\n\s*")
_PARAGRAPH_END = regex.compile(rf"\n(?:[^\S\n]*+\n\s*|(?<={_SENTENCE_END}[^\S\n]*\n)[^\S\n]+)")


def detect_line_mode(sample: str) -> LineMode:
    """Return "paragraphs" if most lines of `sample` fill the wrap width and end mid-sentence."""
    raw_lines = sample.lstrip().split("\n", _SAMPLE_LINE_COUNT)[:_SAMPLE_LINE_COUNT]
    paragraphs = _PARAGRAPH_END.split("\n".join(map(str.rstrip, raw_lines)).rstrip())
    # One (line, first word of the next line) pair per line break inside a paragraph.
    breaks = [
        (line, next_line.split(None, 1)[0])
        for paragraph in paragraphs
        for line, next_line in pairwise(paragraph.split("\n"))
        if next_line.strip()
    ]
    if not breaks:
        return "sentences"
    hard_break_rate = fmean(
        bool(_TRAILING_SENTENCE_END.match(line)) or word.istitle() for line, word in breaks
    )
    # Log and table records start with the same character. Digits and punctuation are one class.
    initial_counts = Counter(word[0] if word[0] > "9" else "" for _, word in breaks)
    if hard_break_rate >= 0.5 or max(initial_counts.values()) > max(0.6 * len(breaks), 10):
        return "sentences"
    starts = range(0, len(breaks), _WIDTH_WINDOW_LINES)
    windows = (breaks[start : start + _WIDTH_WINDOW_LINES] for start in starts)
    full_line_rate = sum(map(_count_full_lines, windows)) / len(breaks)
    if len(paragraphs) - 1 > len(breaks) / 50:
        return "paragraphs" if full_line_rate > 0.7 else "sentences"
    multi_sentence_rate = fmean(bool(_INNER_SENTENCE_END.search(line)) for line, _ in breaks)
    return "paragraphs" if full_line_rate > 0.85 and multi_sentence_rate > 0.05 else "sentences"


def _count_full_lines(breaks: list[tuple[str, str]]) -> int:
    """Count the lines that the next word would extend to about the wrap width or beyond."""
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 4 // 5]
    if not _MIN_WRAP_WIDTH <= width <= _MAX_WRAP_WIDTH:
        return 0
    word_widths = (
        1 if _UNSPACED_CHARACTER.search(word) else 1 + min(len(word), _MAX_WRAPPED_WORD_LENGTH)
        for _, word in breaks
    )
    return sum(
        0.9 * width - word_width < len(line) <= 1.15 * width
        for (line, _), word_width in zip(breaks, word_widths, strict=True)
    )


def _apply_line_mode(text: str, line_mode: LineMode) -> str:
    """Keep one newline per logical line. `text` must not end partway through a whitespace run."""
    if line_mode == "sentences":
        return _NEWLINE_AND_WHITESPACE.sub("\n", text)
    if line_mode == "paragraphs":
        paragraphs = _PARAGRAPH_END.split(text)
        return "\n".join(paragraph.replace("\n", _SOFT_BREAK) for paragraph in paragraphs)
    return text


# Tokenizers

# Order matters: deleting a quote can complete a <br /> tag.
_BASIC_ENGLISH_REPLACEMENTS = (
    ('"', ""),
    *((separator, " ") for separator in ("<br />", ";", ":")),
    *((punctuation, f" {punctuation} ") for punctuation in "'.,()!?"),
)

# Some Arabic signs join the next character; they must not absorb whitespace or a special token.
_GRAPHEME = r"\p{Grapheme_Cluster_Break=Prepend}+(?=[\s<])|\X"
_WORD_CHARACTER = rf"[a-zA-Z0-9[[\p{{L}}\p{{N}}]--{UNSPACED_SCRIPTS}]\p{{M}}\u200c\u200d]"
_WORD = rf"{_WORD_CHARACTER}++(?:(?:['\u2019]|[.,](?<=\d.)(?=\d)){_WORD_CHARACTER}++)*+"
_PUNCTUATION_RUN = "|".join(rf"{regex.escape(symbol)}{{2,}}" for symbol in "-.*=_~#\u2014\u2026")
_WORD_TOKEN = regex.compile(rf"(?V1)(?=\S)(?:{_WORD}|{UNK}|{EOS}|{_PUNCTUATION_RUN}|{_GRAPHEME})")

_CHARACTER_TOKEN = regex.compile(rf" |{UNK}|{EOS}|(?!\0)(?:{_GRAPHEME})")
_UNSPACED_SOFT_BREAK = regex.compile(
    rf"(?<={UNSPACED_SCRIPTS}|{FULLWIDTH_PUNCTUATION})[^\S\n]*{_SOFT_BREAK}[^\S\n]*"
)
_PADDED_NEWLINE = regex.compile(r" ?\n ?")
_INLINE_WHITESPACE = regex.compile(r"[^\S\n]+")


def _tokenize_whitespace(text: str) -> str:
    return text.replace("\n", f" {EOS} ")


def _tokenize_basic_english(text: str) -> str:
    for old, new in _BASIC_ENGLISH_REPLACEMENTS:
        text = text.replace(old, new)
    return _tokenize_whitespace(text)


def _tokenize_words(text: str) -> list[str]:
    return _WORD_TOKEN.findall(_tokenize_whitespace(text))


def _tokenize_characters(text: str) -> list[str]:
    # NUL separates graphemes without producing a token.
    text = _INLINE_WHITESPACE.sub(" ", _UNSPACED_SOFT_BREAK.sub("\0", text))
    return _CHARACTER_TOKEN.findall(_PADDED_NEWLINE.sub(EOS, text))


class Tokenizer(NamedTuple):
    tokenize: Callable[[str], Tokens]
    boundary_pattern: regex.Pattern[str]
    """Matches the last position at which text can be split without changing its tokens."""


def _compile_boundary_pattern(*alternatives: str) -> regex.Pattern[str]:
    after_whitespace = r'(?<=\s)[^\s/"]'  # but not inside basic_english's <br />
    return regex.compile("(?rV1)" + "|".join((after_whitespace, *alternatives)))


_BASE_LETTER = r"[\p{L}&&\p{Grapheme_Cluster_Break=Other}]"
_UNSPACED_LETTER = rf"[{_BASE_LETTER}&&{UNSPACED_SCRIPTS}]"
_WORD_BOUNDARY = _compile_boundary_pattern(
    rf"(?<=[,;|]){_BASE_LETTER}", rf"(?<={_UNSPACED_LETTER}){_UNSPACED_LETTER}"
)
# Never inside <unk> or <eos>, nor next to a Greek sigma, whose lowercase form depends on context.
_CHARACTER_BOUNDARY = _compile_boundary_pattern(
    rf"(?<=[{_BASE_LETTER}\d--\p{{Greek}}]{{3}})[{_BASE_LETTER}\d--\p{{Greek}}]"
)
WHITESPACE = Tokenizer(_tokenize_whitespace, _compile_boundary_pattern())
BASIC_ENGLISH = Tokenizer(_tokenize_basic_english, _compile_boundary_pattern())
WORDS = Tokenizer(_tokenize_words, _WORD_BOUNDARY)
CHARACTERS = Tokenizer(_tokenize_characters, _CHARACTER_BOUNDARY)


def tokenize_text(text: str, config: DataConfig) -> Tokens:
    """Tokenize any number of lines. Each newline becomes `<eos>` if `config.eos` is set."""
    text = normalize_case(text, config)
    if not config.eos:
        text = text.replace("\n", _SOFT_BREAK)
    tokenizer: Tokenizer = TOKENIZERS[config.tokenizer]
    return tokenizer.tokenize(text)


def normalize_case(text: str, config: DataConfig) -> str:
    return text.lower() if config.lowercase or config.tokenizer == "basic_english" else text


def to_token_list(tokens: Tokens) -> list[str]:
    return tokens.split() if isinstance(tokens, str) else tokens


def get_start_token(config: DataConfig) -> str:
    """Return the input token from which a text's first token is predicted."""
    return EOS if config.eos else UNK


# Chunked file reading

ENCODING_ERROR_HINT = (
    "If it is text in another encoding, set data.encoding: for example cp1252 or latin-1 for "
    "Western European languages, cp1251 for Cyrillic, gb18030 for Chinese, or cp932 for Japanese. "
    "If the files have different encodings, convert them all to UTF-8"
)
_C1_CONTROL = re.compile("[\x80-\x9f]")
_MAX_TOKEN_CHARACTERS = 1 << 22
_MAX_SAMPLE_CHARACTERS = 1 << 22
_LOOKBEHIND_LENGTH = 4


def tokenize_file(
    path: Path, config: DataConfig, progress_callback: Callable[[int], object] | None = None
) -> tuple[LineMode, Iterator[Tokens]]:
    """Tokenize a corpus file, which `validate_source_encoding` checks if the text is new."""
    line_mode, chunks = read_chunks(path, config, progress_callback, is_new_text=False)
    return line_mode, (tokenize_text(chunk, config) for chunk in chunks)


def decode_file(
    path: Path,
    config: DataConfig,
    progress_callback: Callable[[int], object] | None = None,
    rejects_utf_8: bool = True,
) -> Iterator[str]:
    chunks = read_text(
        path,
        config.encoding,
        error_hint=ENCODING_ERROR_HINT,
        progress_callback=progress_callback,
        rejects_utf_8=rejects_utf_8,
    )
    if config.normalize and codecs.lookup(config.encoding).name.startswith("iso8859"):
        return _validate_iso_8859(chunks, path, config.encoding)
    return chunks


def read_chunks(
    path: Path,
    config: DataConfig,
    progress_callback: Callable[[int], object] | None = None,
    is_new_text: bool = True,
) -> tuple[LineMode, Iterator[str]]:
    """Return the file's line mode, and its text in that mode as separately tokenizable chunks.

    `is_new_text` adds the checks that the corpus of an existing run may fail.
    """
    chunks = decode_file(path, config, progress_callback, rejects_utf_8=is_new_text)
    if config.normalize:
        chunks = map(remove_invisible_characters, chunks)
    chunks = _align_to_token_boundaries(chunks, path, config, is_new_text)
    if config.normalize:
        chunks = map(normalize_unicode, chunks)
    if not config.eos:
        line_mode: LineMode = "sentences"
    elif config.lines == "auto":
        sample_chunks = _read_sample(chunks)
        line_mode, chunks = detect_line_mode("".join(sample_chunks)), chain(sample_chunks, chunks)
    else:
        line_mode = config.lines
    if line_mode != "verbatim":
        chunks = _strip_leading_whitespace(chunks)
    chunks = _terminate_last_line(chunks, line_mode)
    return line_mode, (_apply_line_mode(chunk, line_mode) for chunk in chunks)


def _validate_iso_8859(chunks: Iterable[str], path: Path, encoding: str) -> Iterator[str]:
    """Reject C1 controls: they are misdecoded characters that normalization would drop silently."""
    for chunk in chunks:
        if _C1_CONTROL.search(chunk):
            raise EncodingError(
                f"{path} is not {encoding} text: it contains bytes in the range 0x80-0x9f",
                "Try data.encoding=cp1252 if it is from Windows. If the files have different "
                "encodings, convert them all to UTF-8",
            )
        yield chunk


def _align_to_token_boundaries(
    chunks: Iterable[str], path: Path, config: DataConfig, is_new_text: bool
) -> Iterator[str]:
    """Re-split `chunks` so that each boundary is between tokens and never precedes whitespace."""
    boundary_pattern = TOKENIZERS[config.tokenizer].boundary_pattern
    pending, lookbehind, token_length = list[str](), "", 0
    for chunk in chunks:
        match = boundary_pattern.search(lookbehind + chunk, pos=len(lookbehind))
        if match:
            boundary = match.start() - len(lookbehind)
            yield "".join([*pending, chunk[:boundary]])
            pending, token_length = [chunk[boundary:]], 0
        else:
            pending.append(chunk)
            token_length = token_length + len(chunk) if chunk.split(None, 1) == [chunk] else 0
        if token_length > _MAX_TOKEN_CHARACTERS:
            raise InputError(
                f"{path} has more than {_MAX_TOKEN_CHARACTERS:,} consecutive characters without "
                f"whitespace, which data.tokenizer={config.tokenizer} cannot split. Use "
                "data.tokenizer=words for Chinese, Japanese or Thai, or data.tokenizer=characters "
                "for text that has no words"
            )
        if is_new_text and sum(map(len, pending)) > _MAX_TOKEN_CHARACTERS and not token_length:
            raise InputError(
                f"{path} has more than {_MAX_TOKEN_CHARACTERS:,} consecutive characters that are "
                "whitespace, or words that start with a quote or a slash. Delete or split them"
            )
        lookbehind = (lookbehind + chunk[-_LOOKBEHIND_LENGTH:])[-_LOOKBEHIND_LENGTH:]
    yield "".join(pending)


def _read_sample(chunks: Iterator[str]) -> list[str]:
    """Consume and return enough of `chunks` for `detect_line_mode`."""
    sample_chunks, line_count, character_count = [], 0, 0
    for chunk in chunks:
        sample_chunks.append(chunk)
        line_count += chunk.count("\n")
        character_count += len(chunk)
        if line_count > 2 * _SAMPLE_LINE_COUNT or character_count > _MAX_SAMPLE_CHARACTERS:
            break
    return sample_chunks


def _strip_leading_whitespace(chunks: Iterator[str]) -> Iterator[str]:
    first_chunk = next(filter(None, map(str.lstrip, chunks)), None)
    if first_chunk:
        yield first_chunk
        yield from chunks


def _terminate_last_line(chunks: Iterator[str], line_mode: LineMode) -> Iterator[str]:
    last_chunk = next(chunks, "")
    for chunk in chunks:
        yield last_chunk
        last_chunk = chunk
    if last_chunk and line_mode == "verbatim":
        yield last_chunk.removesuffix("\n") + "\n"
    elif last_chunk:
        yield last_chunk.rstrip() + "\n\n"
