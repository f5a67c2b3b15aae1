"""Test tokenization of user text and detokenization of model output."""

import random

import pytest

from lmtrain.config.schema import DataConfig
from lmtrain.data.corpus import load_corpus
from lmtrain.data.tokenization import (
    normalize_unicode,
    remove_invisible_characters,
    to_token_list,
    tokenize_text,
)
from lmtrain.data.user_text import Detokenizer, UserTextTokenizer
from lmtrain.data.vocabulary import Vocabulary

WIKITEXT_WORDS = (
    """the , . " @-@ 's 't ( ) @,@ @.@ $ no The I dog ran don John well known Mr. no. 1 000 5 é"""
)
TREEBANK_WORDS = "the N dog ran do n't ca 's mr. well-known $"
RAW_TEXT_WORDS = "the dog dog, ran. ran, The"


def build_tokenizer(words, **options):
    return UserTextTokenizer(DataConfig(**options), Vocabulary([*words.split(), "<unk>", "<eos>"]))


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (WIKITEXT_WORDS, "The dog ran.", "The dog ran ."),
        (WIKITEXT_WORDS, "The dog ran .", "The dog ran ."),
        (WIKITEXT_WORDS, "“I don\u2019t,” (John's)", "\" I don 't , \" ( John 's )"),
        (WIKITEXT_WORDS, "well-known $1,000.5", "well @-@ known $ 1 @,@ 000 @.@ 5"),
        (WIKITEXT_WORDS, "(Mr. John) no. 5, no.", "( Mr. John ) no. 5 , no ."),
        (WIKITEXT_WORDS, "zebra's dog,ran zebra-dog!", "<unk> 's dog , ran <unk> @-@ dog <unk>"),
        (WIKITEXT_WORDS, "Dog e\u0301, <unk>,", "<unk> é , <unk> ,"),
        (WIKITEXT_WORDS + " :", "1:5 <s>", "1 : 5 <unk>"),
        (TREEBANK_WORDS, "The dog can't, Mr. Dog's", "the dog ca n't <unk> mr. dog 's"),
        (TREEBANK_WORDS, "Don't well-known dog-ran $3.50", "do n't well-known <unk> $ N"),
        (RAW_TEXT_WORDS, "The dog, dog. ran.", "The dog, <unk> ran."),
    ],
)
def test_tokenize_line_follows_conventions_of_vocabulary(words, text, expected):
    text_tokenizer = build_tokenizer(words)
    spans = text_tokenizer.tokenize_line(text)
    assert [token for token, _, _ in spans] == [*expected.split(), "<eos>"]
    assert "".join(text[start:end] for _, start, end in spans) == text.replace(" ", "")
    assert text_tokenizer.tokenize_chunk(text + "\n") == [token for token, _, _ in spans]


def test_wikitext_2_tokenizer_splits_raw_text_and_preserves_pretokenized_text(wikitext_2_directory):
    corpus = load_corpus(DataConfig())
    text_tokenizer = UserTextTokenizer(corpus.config, corpus.vocabulary)
    spans = text_tokenizer.tokenize_line(
        "“The dog didn\u2019t run,” said Mr. Smith's well-known son."
    )
    expected = "\" The dog didn 't run , \" said Mr. Smith 's well @-@ known son . <eos>"
    assert [token for token, _, _ in spans] == expected.split()
    tokens = text_tokenizer.tokenize_chunk((wikitext_2_directory / "valid.txt").read_text("utf-8"))
    assert corpus.vocabulary.encode(tokens).tolist() == corpus.splits["valid"].ids.tolist()


@pytest.mark.parametrize(
    ("tokenizer", "text", "expected"),
    [
        ("words", " İİ e\u0301te\u0301,so\xadft 紅", "İİ|e\u0301te\u0301|,|so\xadft|紅|"),
        ("words", "Don\u2019t\x1b[0m", "Don\u2019t|[|0m|"),
        ("basic_english", '"A"b; <br />b\'s.', "A\"b|b|'|s|.|"),
        ("characters", " E\u0301 \t b ", "E\u0301| \t |b|"),
        ("whitespace", "İ  b\xa0c", "İ|b|c|"),
    ],
)
def test_token_offsets_refer_to_original_text(tokenizer, text, expected):
    spans = build_tokenizer("a", tokenizer=tokenizer, lowercase=True).tokenize_line(text)
    assert "|".join(text[start:end] for _, start, end in spans) == expected


@pytest.mark.parametrize("tokenizer", ["whitespace", "basic_english", "words", "characters"])
def test_tokenize_random_text_gives_ordered_offsets_and_training_tokens(tokenizer):
    rng = random.Random(0)
    fragments = [
        *"ab  .,;'\u2019-\"15紅İΣe\u0301\xad\xa0\t\x1b\x1c\u2028\u200d👩\u06dd",
        "<unk>",
        "<eos>",
    ]
    for _ in range(500):
        options = {name: rng.random() < 0.6 for name in ("lowercase", "normalize", "eos")}
        text_tokenizer = build_tokenizer(WIKITEXT_WORDS, tokenizer=tokenizer, **options)
        text = "".join(rng.choices(fragments, k=rng.randrange(12)))
        spans = text_tokenizer.tokenize_line(text)
        assert all(0 <= start <= end <= len(text) for _, start, end in spans), text
        assert [start for _, start, _ in spans] == sorted(start for _, start, _ in spans), text
        if tokenizer != "whitespace":
            normalized = (
                normalize_unicode(remove_invisible_characters(text))
                if options["normalize"]
                else text
            )
            if "\u2028" in text:  # the line separator adds an <eos>
                continue
            expected = to_token_list(tokenize_text(normalized + "\n", text_tokenizer.config))
            assert [t for t, _, _ in spans if t.strip()] == [t for t in expected if t.strip()], text


@pytest.mark.parametrize(
    ("tokenizer", "tokens", "expected"),
    [
        (
            "words",
            '" Well , " he said -- a well - known ( fact ) ...',
            '"Well," he said--a well-known (fact)...',
        ),
        ("words", "“ Yes ? ” <eos> _ So _ it is : $ 5 , 3 %", "“Yes?”\n_So_ it is: $5, 3%"),
        ("words", "紅 樓 ， GPU 夢 。 <eos> ที่ นี่", "紅樓，GPU夢。\nที่นี่"),
        (
            "whitespace",
            "John 's 1 @,@ 000 well @-@ known - do n't",
            "John's 1,000 well-known - don't",
        ),
        ("basic_english", "it ' s the dogs ' day .", "it's the dogs' day."),
        ("basic_english", "3 . 14 or 1 , 000 , 2", "3.14 or 1,000, 2"),
        ("words", "said ' good ' at 3 : 30 „ Tag “ und", "said 'good' at 3:30 „Tag“ und"),
        ("whitespace", "Mr. O 'Brien 's dogs ' day", "Mr. O'Brien's dogs' day"),
        ("characters", "a , b <eos> c", "a,b\nc"),
    ],
)
def test_detokenizer_restores_conventional_spacing(tokenizer, tokens, expected):
    actual = "".join(map(Detokenizer(tokenizer).decode_token, tokens.split()))
    assert actual == expected
