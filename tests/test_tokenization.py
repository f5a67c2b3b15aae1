"""Test the conversion of a file's bytes to tokens."""

import gzip
import random
import textwrap
import tracemalloc
import unicodedata
from pathlib import Path

import pytest
from helpers import generate_paragraphs, write_wrapped_text

from lmtrain.config.resolution import load_config
from lmtrain.config.schema import DataConfig
from lmtrain.data.tokenization import detect_line_mode, read_chunks, to_token_list, tokenize_file
from lmtrain.data.vocabulary import TokenIndexer
from lmtrain.errors import InputError

TOKENIZER_NAMES = ["whitespace", "basic_english", "words", "characters"]


def tokenize_content(content, name="f", **options):
    """Tokenize `content` as a file. Return the tokens joined by "|", with <eos> as "¶"."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    _, chunks = tokenize_file(Path(name), DataConfig(**options))
    tokens = (token for chunk in chunks for token in to_token_list(chunk))
    return "|".join(tokens).replace("<eos>", "¶")


def test_basic_english_tokenizer_lowercases_and_splits_punctuation():
    text = 'Don\'t say "Hi"; go:<br />now (A-1, 3.5)!? a"b\n'
    tokens = tokenize_content(text, tokenizer="basic_english", eos=False)
    assert tokens == "don|'|t|say|hi|go|now|(|a-1|,|3|.|5|)|!|?|ab"


def test_whitespace_tokenizer_appends_eos_to_every_line():
    assert tokenize_content("\nA b.\n\n c\n ") == "¶|A|b.|¶|¶|c|¶|¶"
    assert tokenize_content("A b.\n", lowercase=True, eos=False) == "a|b."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("“Don\u2019t,” he said.", "“|Don't|,|”|he|said|."),
        ("l'homme rock'n'roll 'tis dogs'", "l'homme|rock'n'roll|'|tis|dogs|'"),
        ("well-known--so... _it_ ((a))!!", "well|-|known|--|so|...|_|it|_|(|(|a|)|)|!|!"),
        ("3.14 1,000 1st a.b x,5 $5.", "3.14|1,000|1st|a|.|b|x|,|5|$|5|."),
        ("नमस्ते दुनिया। שָׁלוֹם 안녕 q\u0307x", "नमस्ते|दुनिया|।|שָׁלוֹם|안녕|q\u0307x"),
        ("می\u200cخواهم", "می\u200cخواهم"),
        ("紅樓。ひらカードGPUで2024年", "紅|樓|。|ひ|ら|カ|ー|ド|GPU|で|2024|年"),
        ("ที่นี่\u200bน้ำ", "ที่|นี่|น้ำ"),
        ("hi👩\u200d👧🇫🇷 <unk><b>", "hi|👩\u200d👧|🇫🇷|<unk>|<|b|>"),
    ],
)
def test_words_tokenizer_splits_text_in_any_script(text, expected):
    assert tokenize_content(text, tokenizer="words", eos=False) == expected


def test_lowercase_option_converts_non_ascii_letters():
    assert tokenize_content("ÉTÉ Été", tokenizer="words", lowercase=True) == "été|été|¶"


def test_characters_tokenizer_keeps_graphemes_and_collapses_whitespace():
    text = "Aq\u0307 \t b \nc\n\n紅 \n樓"
    assert (
        tokenize_content(text, tokenizer="characters", lines="sentences")
        == "A|q\u0307| |b|¶|c|¶|紅|¶|樓|¶"
    )
    assert (
        tokenize_content(text, tokenizer="characters", lines="paragraphs")
        == "A|q\u0307| |b| |c|¶|紅|樓|¶"
    )
    assert tokenize_content("a\n\nb", tokenizer="characters", eos=False) == "a| |b| "


@pytest.mark.parametrize(
    ("line_mode", "expected"),
    [
        ("verbatim", "¶|a|¶|b.|¶|c|¶|d|¶|¶|¶|e|¶|¶"),
        ("sentences", "a|¶|b.|¶|c|¶|d|¶|e|¶"),
        ("paragraphs", "a|b.|¶|c|d|¶|e|¶"),
    ],
)
def test_line_mode_determines_eos_positions(line_mode, expected):
    assert tokenize_content("\na\nb. \n  c\n  d\n \n\ne\n\n", lines=line_mode) == expected


PARAGRAPHS = generate_paragraphs(60)
SENTENCES = [sentence + "." for text in PARAGRAPHS for sentence in text[:-1].split(". ")]
HAN_PARAGRAPHS = [
    "".join(chr(0x4E00 + len(w)) + "。" * (w[-1] == ".") for w in p.split()) for p in PARAGRAPHS
]


def wrap_paragraphs(paragraphs, separator="\n\n", **options):
    return separator.join(textwrap.fill(paragraph, **options) for paragraph in paragraphs)


@pytest.mark.parametrize(
    "text",
    [
        wrap_paragraphs(PARAGRAPHS),
        wrap_paragraphs(PARAGRAPHS, width=40),
        wrap_paragraphs(PARAGRAPHS, width=120).upper(),
        wrap_paragraphs(PARAGRAPHS, "\n", initial_indent="    "),
        wrap_paragraphs(PARAGRAPHS, initial_indent="  ", subsequent_indent="  "),
        wrap_paragraphs(PARAGRAPHS).replace(".", "").lower(),
        wrap_paragraphs(PARAGRAPHS[:3]),
        wrap_paragraphs(HAN_PARAGRAPHS, "\n", width=30, initial_indent="\u3000\u3000"),
        wrap_paragraphs(PARAGRAPHS, width=50) + "\n\n" + wrap_paragraphs(PARAGRAPHS, width=75),
    ],
    ids=[
        "default width",
        "width 40",
        "uppercase",
        "first-line indent",
        "block indent",
        "no periods",
        "short",
        "Chinese",
        "two widths",
    ],
)
def test_detect_line_mode_on_wrapped_prose_returns_paragraphs(text):
    assert detect_line_mode(text) == "paragraphs"


@pytest.mark.parametrize(
    "lines",
    [
        SENTENCES,
        [line + "\n" * (index % 9 == 0) for index, line in enumerate(SENTENCES)],
        [line.lower()[:-1] + "\n" * (index % 9 == 0) for index, line in enumerate(SENTENCES)],
        [line[:40] + "." for line in SENTENCES],
        [line.lower()[:30].strip(".") for line in SENTENCES],
        PARAGRAPHS,
        [paragraph + "\n" for paragraph in PARAGRAPHS],
        [line[:35] + "," + "\n" * (index % 4 == 0) for index, line in enumerate(SENTENCES)],
        ["one line"],
        ["Transcript", "", *(line.lower()[:30].strip(".") for line in SENTENCES)],
        [f"[12:{i % 60:02}] a.b: {line[:30]}".strip(".") for i, line in enumerate(SENTENCES)],
        [
            line.lower()[: 20 + i * 7 % 25].strip(".") + "\n" * (i % 4 == 0)
            for i, line in enumerate(SENTENCES)
        ],
    ],
    ids=[
        "sentences",
        "grouped sentences",
        "unpunctuated transcript",
        "equal lengths",
        "list",
        "paragraph per line",
        "blank-line separated",
        "verse",
        "single line",
        "list with heading",
        "chat log",
        "lyrics",
    ],
)
def test_detect_line_mode_on_unwrapped_lines_returns_sentences(lines):
    assert detect_line_mode("\n".join(lines)) == "sentences"


def test_tokens_are_independent_of_line_wrapping():
    expected = tokenize_content("\n".join(PARAGRAPHS), tokenizer="words")
    assert expected.count("¶") == len(PARAGRAPHS)
    for text in (
        wrap_paragraphs(PARAGRAPHS),
        wrap_paragraphs(PARAGRAPHS, "\n", width=55, initial_indent="\t"),
    ):
        assert tokenize_content(text, tokenizer="words") == expected


FILE_VARIANTS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "line separators": lambda text: text.replace("\n", "\u2028"),
    "trailing spaces": lambda text: text.replace("\n", " \t \n"),
    "surrounding blank lines": lambda text: f"\n \n{text}\n\n \n",
    "no trailing newline": str.rstrip,
    "no-break spaces": lambda text: text.replace(" l", "\xa0l").replace(" t", "\u202ft"),
    "NFD": lambda text: unicodedata.normalize("NFD", text),
    "invisible characters": lambda text: (
        text.replace("ri", "r\xadi").replace("\n\n", "\n\ufeff\n") + "\x1a"
    ),
}


@pytest.mark.parametrize("tokenizer", TOKENIZER_NAMES)
@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_tokens_with_text_config_are_independent_of_file_format(variant, tokenizer):
    config = load_config("text.yaml", ["data.source=f", f"data.tokenizer={tokenizer}"])
    options = config.data.model_dump()
    for text in (write_wrapped_text("book", 12), "\n".join(SENTENCES[:30]) + "\n"):
        assert tokenize_content(FILE_VARIANTS[variant](text), **options) == tokenize_content(
            text, **options
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_default_config_accepts_any_bom_and_newline_style(encoding, newline, monkeypatch):
    monkeypatch.setattr("lmtrain.utils.files.READ_BLOCK_BYTES", 1)
    text = newline.join(["café 紅樓", "", "two\twords "])
    assert tokenize_content(text.encode(encoding)) == "café|紅樓|¶|¶|two|words|¶"


TEXT_FRAGMENTS = [
    *"ab \n\n.,;'\u2019-\"/15紅樓。ที่น้ำΣΑe\u0301\xad\xa0\t\r\u1100\u1161\u11a8가\u200d👩\u06dd",
    *("<br />", '<br "/>', "<unk>", "<eos>", "abcde", "\n  ", "\r\n", "ｶﾞ", "か\u3099", "ក្ក"),
]


@pytest.mark.parametrize("tokenizer", TOKENIZER_NAMES)
def test_tokens_are_independent_of_chunk_boundaries(tokenizer, monkeypatch):
    rng = random.Random(0)
    for _ in range(150):
        text = "".join(rng.choices(TEXT_FRAGMENTS, k=60))
        options = {name: rng.random() < 0.7 for name in ("lowercase", "normalize", "eos")}
        options |= {"lines": rng.choice(["verbatim", "sentences", "paragraphs"])}
        results = []
        for block_bytes in (10_000, 1, rng.randrange(2, 30)):
            monkeypatch.setattr("lmtrain.utils.files.READ_BLOCK_BYTES", block_bytes)
            results.append(tokenize_content(text, tokenizer=tokenizer, **options))
        assert results[0].split("|") == results[1].split("|") == results[2].split("|"), options


@pytest.mark.parametrize("tokenizer", ["words", "characters"])
def test_tokenizer_preserves_non_whitespace_characters(tokenizer):
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices(TEXT_FRAGMENTS, k=60)).replace("<eos>", "")
        tokens = tokenize_content(text, tokenizer=tokenizer, normalize=False, eos=False)
        assert "".join(tokens.replace("|", "").split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("repeated_text", "tokenizer"),
    [
        ("a word ", "whitespace"),
        ("紅樓夢。", "words"),
        ("ab,cd,", "words"),
        ("GATTACA", "characters"),
    ],
)
def test_tokenize_long_line_uses_bounded_memory(repeated_text, tokenizer, monkeypatch):
    monkeypatch.setattr("lmtrain.utils.files.READ_BLOCK_BYTES", 500)
    Path("f").write_text(repeated_text * 25_000, encoding="utf-8")
    _, chunks = tokenize_file(Path("f"), DataConfig(tokenizer=tokenizer, lines="sentences"))
    tracemalloc.start()
    token_count = sum(len(to_token_list(chunk)) for chunk in chunks)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (
        token_count == 25_000 * tokenize_content(repeated_text, tokenizer=tokenizer).count("|") + 1
    )
    assert peak_bytes < 100_000


@pytest.mark.parametrize("slot_bits", [2, 19])
def test_token_indexer_matches_str_split(slot_bits, monkeypatch):
    monkeypatch.setattr("lmtrain.data.vocabulary._SLOT_BITS", slot_bits)
    rng, indexer = random.Random(0), TokenIndexer()
    words = [
        stem * n + suffix for stem in "aé紅" for n in range(20) for suffix in ("", "b", "\x01")
    ]
    spaces = [chr(code) for code in range(0x3001) if chr(code).isspace()]
    for trial in range(300):
        separators = spaces if trial % 3 == 0 else spaces[:10]
        text = "".join(rng.choice(words) + rng.choice(separators) for _ in range(trial % 40))
        indices = indexer.index_tokens(text[: -1 if trial % 2 else None])
        assert [indexer.unique_tokens[index] for index in indices] == text.split()


def test_tokenize_token_over_length_limit_raises():
    with pytest.raises(InputError, match=r"without whitespace.*data.tokenizer=whitespace"):
        tokenize_content("a" * 5_000_000)


@pytest.mark.parametrize("repeated_text", ["  ", "\n\n", '" '])
def test_read_chunks_without_boundary_raises_but_corpus_is_accepted(repeated_text, monkeypatch):
    monkeypatch.setattr("lmtrain.data.tokenization._MAX_TOKEN_CHARACTERS", 100)
    monkeypatch.setattr("lmtrain.utils.files.READ_BLOCK_BYTES", 10)
    assert tokenize_content(f"a {repeated_text * 100} b").endswith("b|¶")
    with pytest.raises(InputError, match="more than 100 consecutive characters that are white"):
        list(read_chunks(Path("f"), DataConfig())[1])


@pytest.mark.parametrize("actual_encoding", ["cp1252", "utf-8"])
def test_latin_1_on_file_in_other_encoding_raises(actual_encoding):
    assert (
        tokenize_content("café".encode("latin-1"), tokenizer="words", encoding="latin-1")
        == "café|¶"
    )
    with pytest.raises(InputError, match=r"not latin-1 text.*cp1252"):
        tokenize_content(
            "l\u2019œuvre".encode(actual_encoding), tokenizer="words", encoding="latin-1"
        )


def test_gzip_file_is_decompressed_and_corrupt_file_raises():
    compressed = gzip.compress("café\r\n".encode("utf-16"))
    assert tokenize_content(compressed, "f.TXT.GZ") == "café|¶"
    for corrupt in (compressed[:-6], b"plain", compressed[:12] + b"\xff" * 20):
        with pytest.raises(InputError, match=r"f.gz is truncated or is not a valid gzip file"):
            tokenize_content(corrupt, "f.gz")
