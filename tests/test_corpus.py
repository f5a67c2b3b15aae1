"""Test corpus loading, vocabulary construction and the token cache."""

import json
import os
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import write_wrapped_text

from lmtrain.config.schema import DataConfig
from lmtrain.data.corpus import load_corpus
from lmtrain.data.datasets import build_python_docs_splits
from lmtrain.data.statistics import compute_repeat_rates
from lmtrain.data.tokenization import tokenize_file
from lmtrain.errors import InputError


def write_splits(train="b a b\nc a b\n", valid="a zebra\n", test="c\n"):
    Path("text").mkdir(exist_ok=True)
    for split, text in (("train", train), ("valid", valid), ("test", test)):
        Path("text", f"{split}.txt").write_bytes(text.encode() if isinstance(text, str) else text)


def load_test_corpus(**overrides):
    return load_corpus(DataConfig(**{"source": "text", "min_freq": 1} | overrides))


def decode_split(corpus, split):
    return " ".join(corpus.vocabulary.words[i] for i in corpus.splits[split].ids)


def test_vocabulary_uses_only_train_split_sorted_by_descending_frequency():
    write_splits()
    corpus = load_test_corpus()
    assert corpus.vocabulary.words == ["b", "<eos>", "a", "c", "<unk>"]
    assert decode_split(corpus, "valid") == "a <unk> <eos>"
    assert corpus.splits["valid"].unknown_rate == 1 / 3
    assert corpus.splits["valid"].start_id == 1
    assert load_test_corpus(eos=False).splits["valid"].start_id == 3


def test_min_freq_adds_rare_word_counts_to_unk():
    write_splits(train="a a b c d <unk>\n")
    corpus = load_test_corpus(min_freq=2)
    assert corpus.vocabulary.words == ["<unk>", "a", "<eos>"]
    assert corpus.splits["train"].unknown_rate == 4 / 7


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ("a a a b b c", "a a a b b <unk>"),
        ("a a a a b c <unk>", "a a a a <unk> <unk> <unk>"),  # one literal <unk> has no effect
        ("a a a b <unk> <unk>", "a a a b <unk> <unk>"),
        ("a a b c d", "a a b c d"),
    ],
)
def test_auto_min_freq_replaces_singletons_unless_unk_or_singletons_are_frequent(train, expected):
    write_splits(train=train)
    assert decode_split(load_corpus(DataConfig(source="text")), "train") == f"{expected} <eos>"


def test_max_vocab_includes_special_tokens_and_keeps_most_frequent_words():
    write_splits(train="a a a b b c c d\n")
    assert load_test_corpus(max_vocab=4).vocabulary.words == ["<unk>", "a", "b", "<eos>"]
    assert load_test_corpus(max_vocab=4, eos=False).vocabulary.words == ["a", "b", "c", "<unk>"]


def test_load_after_moving_source_uses_memory_mapped_cache(monkeypatch):
    write_splits()
    load_test_corpus()
    Path("text").rename("moved")
    monkeypatch.setattr("lmtrain.data.preprocessing.tokenize_file", None)
    corpus = load_test_corpus(source="moved")
    assert isinstance(corpus.splits["train"].ids, np.memmap)
    assert decode_split(corpus, "train") == "b a b <eos> c a b <eos>"
    assert len(list(Path("moved").iterdir())) == 3


def test_cache_key_depends_on_content_config_and_vocabulary():
    write_splits()
    load_test_corpus()
    write_splits(test="a\n")
    assert decode_split(load_test_corpus(), "test") == "a <eos>"
    assert decode_split(load_test_corpus(eos=False), "test") == "a"
    write_splits(train="zebra zebra a\n")
    assert decode_split(load_test_corpus(), "valid") == "a zebra <eos>"


def test_load_after_edit_with_same_size_and_mtime_reads_new_content():
    write_splits()
    load_test_corpus()
    original_stat = Path("text/test.txt").stat()
    Path("text/test.txt").write_text("a\n")
    os.utime("text/test.txt", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert decode_split(load_test_corpus(), "test") == "a <eos>"


def test_edit_during_preprocessing_raises_and_is_not_cached(monkeypatch):
    write_splits()

    def modify_then_tokenize(*args):
        write_splits(train="x y z\n")
        return tokenize_file(*args)

    with monkeypatch.context() as patch:
        patch.setattr("lmtrain.data.preprocessing.tokenize_file", modify_then_tokenize)
        with pytest.raises(InputError, match=r"train.txt was modified while"):
            load_test_corpus()
    write_splits()
    assert decode_split(load_test_corpus(), "train") == "b a b <eos> c a b <eos>"


def edit_cache_value(content):
    """Change the last id, or the last word or number of a JSON entry, to another valid one."""
    if not content.startswith((b"[", b"{")):
        return content[:-4] + bytes([content[-4] ^ 1, 0, 0, 0])
    return re.sub(rb'(?s)(.*)(0|(?<=")c(?="))', rb"\g<1>1", content, count=1)


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path, _: path.unlink(),
        lambda path, _: os.truncate(path, 4),
        lambda path, _: path.write_text("null"),
        lambda path, _: path.write_bytes(edit_cache_value(path.read_bytes())),
        lambda path, other_path: path.write_bytes(other_path.read_bytes()),
    ],
    ids=["deleted", "truncated", "overwritten", "edited", "swapped"],
)
def test_load_with_any_corrupt_cache_file_rebuilds_it(corrupt_file, capsys):
    def load_results():
        corpus = load_test_corpus()
        splits = [(decode_split(corpus, name), s.summary) for name, s in corpus.splits.items()]
        return splits, compute_repeat_rates(corpus)

    write_splits()
    expected = load_results()
    paths = sorted(Path("cache/tokens").iterdir())
    for path in paths:
        content = path.read_bytes()
        corrupt_file(path, next(p for p in paths if p.suffix == path.suffix and p != path))
        is_deleted_entry = path.suffix == ".json" and not path.exists()
        assert load_results() == expected
        assert path.read_bytes() == content
        assert (path.stem in capsys.readouterr().err) != is_deleted_entry


def test_load_with_edited_python_docs_restores_them():
    expected = load_test_corpus(source="python-docs")
    expected.source.file_groups["test"].path.write_text("the object")
    assert load_test_corpus(source="python-docs").fingerprints == expected.fingerprints


def test_cache_miss_removes_only_stale_partial_files():
    write_splits()
    load_test_corpus()
    stale_path, recent_path = (Path(f"cache/tokens/.{name}.ids.1.partial") for name in "ab")
    stale_path.touch()
    recent_path.touch()
    os.utime(stale_path, (0, 0))
    load_test_corpus(eos=False)
    assert (stale_path.exists(), recent_path.exists()) == (False, True)


def test_concurrent_preprocessing_produces_identical_cache_entries(monkeypatch):
    write_wrapped_text("book.txt")
    barrier = threading.Barrier(3, timeout=30)

    def wait_then_tokenize(*args):
        barrier.wait()
        return tokenize_file(*args)

    monkeypatch.setattr("lmtrain.data.preprocessing.tokenize_file", wait_then_tokenize)
    with ThreadPoolExecutor(3) as pool:
        corpora = list(pool.map(lambda _: load_test_corpus(source="book.txt"), range(3)))
    corpora.append(load_test_corpus(source="book.txt"))  # a cache miss would time out
    assert len({decode_split(corpus, "train") for corpus in corpora}) == 1
    assert len(list(Path("cache/tokens").iterdir())) == 7


def test_slow_preprocessing_without_terminal_logs_progress(capsys, monkeypatch):
    monkeypatch.setattr("lmtrain.utils.console._PROGRESS_LOG_INTERVAL_SECONDS", 0)
    write_splits()
    load_test_corpus()
    assert "Reading train.txt: 100% of 12.0B" in capsys.readouterr().err


def test_load_with_explicit_encoding_decodes_text():
    write_splits(train="café\n".encode("latin-1"))
    assert decode_split(load_test_corpus(encoding="latin-1"), "train") == "café <eos>"


def test_python_docs_splits_have_no_duplicate_paragraphs():
    texts = build_python_docs_splits()
    line_counts = Counter(
        re.sub(r"\W", "", line) for text in texts.values() for line in text.splitlines()
    )
    assert max(line_counts.values()) == 1
    assert min(len(text.split()) for text in texts.values()) > 2000


@pytest.mark.parametrize(
    ("config", "vocab_size", "token_counts"),
    [
        ("wt2.yaml", 33_278, [2_088_628, 217_646, 245_569]),
        ("wt2-tutorial.yaml", 28_782, [2_049_990, 214_417, 241_859]),
    ],
)
def test_prepare_wikitext_2_by_name_or_path_matches_published_counts(
    run_cli, wikitext_2_directory, config, vocab_size, token_counts
):
    for source in ("wikitext-2", wikitext_2_directory):
        output = run_cli(["prepare", "--config", config, "--json", f"data.source={source}"])
        statistics = json.loads(output.out)
        assert (statistics["vocab_size"], list(statistics["tokens"].values())) == (
            vocab_size,
            token_counts,
        )
        assert statistics["unknown_rate"]["test"] == 15_218 / token_counts[2]
        assert output.err == ""
