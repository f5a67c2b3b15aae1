"""Test file and directory sources, derived splits and repeat rates."""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import generate_paragraphs, read_metrics, write_wrapped_text

from lmtrain.config.schema import DataConfig
from lmtrain.data.corpus import load_corpus
from lmtrain.data.statistics import compute_repeat_rates, compute_training_sketch
from lmtrain.data.vocabulary import Vocabulary

PREPARE_COMMAND = "prepare --config text.yaml"


def load_source(source, **overrides):
    return load_corpus(DataConfig(**{"source": source, "min_freq": 1} | overrides))


def decode_split(corpus, split):
    return [corpus.vocabulary.words[i] for i in corpus.splits[split].ids]


def write_files(files):
    for name, content in files.items():
        content = content.encode() if isinstance(content, str) else content
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.compress(content) if name.lower().endswith("gz") else content)


def split_numbered_lines(path, line_count, words_per_line=9):
    """Load lines that repeat their index. Return each split's words as ints, and the vocabulary."""
    write_files({path: "".join(f"{line} " * words_per_line + "\n" for line in range(line_count))})
    vocabulary = load_source(path, eos=True).vocabulary
    full_vocabulary = Vocabulary(["<unk>", "<eos>", *map(str, range(line_count))])
    corpus = load_corpus(DataConfig(source=path), vocabulary=full_vocabulary)
    return {name: split.ids[split.ids > 1] - 2 for name, split in corpus.splits.items()}, vocabulary


@pytest.mark.parametrize(
    "name_template",
    ["{}", "wiki.{}.tokens", "ptb.{}.txt", "{}.TXT", "{}.txt.gz", "wiki.{}.raw", "{}/1"],
)
@pytest.mark.parametrize("valid_alias", ["valid", "VAL", "Dev", "validation"])
def test_split_files_are_found_by_common_names(name_template, valid_alias):
    texts = {"train": "a b c", valid_alias: "b", "test": "c"}
    write_files({f"text/{name_template.format(split)}": text for split, text in texts.items()})
    write_files({"text/._ptb.train.txt": b"\0", "text/README": "about"})
    corpus = load_source("text")
    assert [decode_split(corpus, split)[:-1] for split in corpus.splits] == [
        ["a", "b", "c"],
        ["b"],
        ["c"],
    ]


def test_plain_split_file_takes_precedence_over_gzip_and_raw():
    write_files({"t/train.txt": "a", "t/train.txt.gz": "b", "t/valid.txt": "a", "t/test.txt": "a"})
    write_files({"t/wiki.train.raw": "c"})
    assert decode_split(load_source("t"), "train") == ["a", "<eos>"]


def test_derived_splits_are_line_aligned_blocks_distributed_across_text():
    line_indices, vocabulary = split_numbered_lines("book.txt", 20_000)
    all_line_indices = np.sort(np.concatenate(list(line_indices.values())))
    assert all_line_indices.tolist() == np.arange(20_000).repeat(9).tolist()
    for name in ("valid", "test"):
        held_out = np.unique(line_indices[name])
        assert len(held_out) * 9 == len(line_indices[name]) == 9000
        blocks = np.split(held_out, np.flatnonzero(np.diff(held_out) > 1) + 1)
        assert [len(block) for block in blocks] == [100] * 10
        assert 1000 <= held_out[0] < 3000
        assert 17_000 < held_out[-1] < 19_000
        assert not vocabulary.ids.keys() & set(map(str, held_out))


@pytest.mark.parametrize(
    ("line_count", "words_per_line"), [(10, 9), (11, 9), (77, 1), (3, 500), (1, 5000)]
)
def test_derived_splits_above_minimum_size_preserve_all_tokens(line_count, words_per_line):
    splits, _ = split_numbered_lines("book.txt", line_count, words_per_line)
    assert sum(map(len, splits.values())) == line_count * words_per_line
    assert all(map(len, splits.values()))


@pytest.mark.parametrize("training_file", ["train.txt", "chapter.txt"])
def test_prepare_with_test_file_derives_only_valid_split(run_cli, training_file):
    write_wrapped_text(f"text/{training_file}")
    write_files({"text/test.txt": "mé to ri"})
    output = run_cli(f"{PREPARE_COMMAND} --json data.source=text")
    assert json.loads(output.out)["cut_blocks"] == {"train": 0, "valid": 4, "test": 0}
    assert json.loads(output.out)["tokens"]["test"] == 4
    assert "Held out the valid split" in output.err
    assert f"The test split is {Path('text/test.txt')}" in output.err


def test_directory_source_concatenates_sorted_files_with_per_file_line_modes(run_cli):
    parts = [generate_paragraphs(50, seed) for seed in range(3)]
    write_files({"concatenated.txt": "\n".join(paragraph for part in parts for paragraph in part)})
    write_wrapped_text("books/a/one.md", 50, seed=0)
    write_files(
        {"books/b.gz": "\n".join(parts[1]), "books/c": "\n".join(parts[2]).encode("utf-16")}
    )
    write_files({"books/cover.png": b"\x89PNG\0\0", "books/.hidden": "x", "books/empty.txt": ""})
    write_files(
        {"books/d copy": Path("books/c").read_bytes(), "books/c.gz": Path("books/c").read_bytes()}
    )
    write_files({"books/paper.pdf": b"%PDF-1.4\n%\xac\xdc \0 "})
    write_files({"books/runs/x/config.yaml": "seed: 1", "books/runs/x/train.log": "seed: 1"})
    Path("books/loop").symlink_to(".")
    fingerprints = [
        load_source(name, tokenizer="words").fingerprints for name in ("books", "concatenated.txt")
    ]
    assert fingerprints[0] == fingerprints[1]
    stderr = run_cli(f"{PREPARE_COMMAND} data.source=books").err
    for expected in (
        "cover.png, paper.pdf: binary content",
        "c.gz, d copy: duplicate content",
        "1 file by paragraph",
        "2 files line by",
    ):
        assert expected in stderr


def test_prepare_with_train_file_reports_skipped_siblings(run_cli):
    write_wrapped_text("essays/train.txt")
    write_files({"essays/bus.txt": "text", "essays/more/a.txt": "text"})
    assert "Skipped bus.txt, more:" in run_cli(f"{PREPARE_COMMAND} data.source=essays").err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no such file or directory: text"),
        ({"text": ""}, "text contains no words"),
        ({"text": "\ufeff \n\n"}, "text contains no words"),
        ({"text": "Too few words."}, "text must have at least 100 tokens"),
        ({"text": b"\x7fELF\0\0\0"}, "text is binary"),
        ({"text": b"\xff\xd8\xff\0\0\0"}, "text is binary"),
        ({"text": b"caf\xe9!"}, "text is not utf-8 text, at line 1. If it is text in another"),
        ({"text/.hidden": "a"}, "text has no text files"),
        ({"text/a.txt": "a" * 99, "text/b.txt": "b".encode("utf-16-le")}, "b.txt is binary"),
        ({"text/a.txt": "a" * 99, "text/b": b"\xe9!"}, "b is not utf-8"),
        ({"text/x/train.txt": "a", "text/x/test.txt": "b"}, "named like separate splits"),
        ({"text/train_data.md": "a", "text/dev1.md": "b"}, "named like separate splits"),
        ({"text/test.txt": "a"}, "text has no train file"),
        ({"text/train": "a", "text/valid": "", "text/test": "a"}, "valid contains no words"),
        ({"text/train": "a", "text/dev": "a", "text/val": "a"}, "multiple valid files (dev, val)"),
    ],
)
def test_prepare_with_invalid_source_fails_on_every_attempt(run_cli, files, message):
    write_files(files)
    for _ in range(2):
        (line,) = run_cli(f"{PREPARE_COMMAND} data.source=text", expected_status=2).err.splitlines()
        assert message in line


def test_prepare_with_mixed_encodings_names_each_failing_file(run_cli):
    encodings = {"a.txt": "utf-8", "b.txt": "cp1252", "c": "cp1252", "d.gz": "utf-8"}
    encodings |= {"e.txt": "utf-8-sig", "f.txt": "utf-16", "test.txt": "cp1252"}
    write_files({f"t/{n}": (f"un café {n} " * 50).encode(e) for n, e in encodings.items()})
    for encoding, expected in (
        ("utf-8", ["b.txt", "c", "test.txt"]),
        ("cp1252", ["a.txt", "d.gz"]),
    ):
        command = f"{PREPARE_COMMAND} data.source=t data.encoding={encoding}"
        stderr = run_cli(command, expected_status=2).err
        assert [name for name in encodings if f"{Path('t', name)} " in stderr] == expected
        assert "convert" in stderr


@pytest.mark.usefixtures("plotting_disabled")
def test_run_trained_on_misdecoded_text_resumes_and_evaluates(run_cli, tiny_corpus, monkeypatch):
    for path in tiny_corpus.iterdir():
        path.write_bytes(path.read_bytes().replace(b"w", "é".encode()))
    command = "train --config tiny.yaml data.encoding=cp1252 train.max_step=2"
    with monkeypatch.context() as patch:  # as in release 0.6.0
        patch.setattr("lmtrain.data.preprocessing.validate_source_encoding", lambda *_: None)
        run_cli(f"{command} --work-dir run")
    assert "train.txt has UTF-8 text" in run_cli(command, expected_status=2).err
    shutil.rmtree("cache")
    expected = run_cli("resume --restart-dir run train.max_step=4").out
    assert read_metrics("run", "test")[-1]["step"] == 4
    assert run_cli("eval --ckpt run").out == expected
    (tiny_corpus / "test.txt").write_text("é5 é6", encoding="utf-8")
    assert "test.txt has UTF-8 text" in run_cli("eval --ckpt run", expected_status=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="requires arbitrary bytes in file names")
@pytest.mark.parametrize("name", ["紅 [a]=é #.txt".encode(), b"caf\xe9.txt"])
def test_prepare_non_ascii_path_in_ascii_locale_gives_same_output(name):
    write_wrapped_text("book.txt")
    Path(os.fsdecode(name)).write_bytes(Path("book.txt").read_bytes())
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "lmtrain", *PREPARE_COMMAND.split(), "--json"]
    outputs = [
        subprocess.check_output([*command, b"data.source=" + path], env=os.environ | environment)
        for path, environment in ((b"book.txt", {}), (name, ascii_locale | {"LMTRAIN_CACHE": "c"}))
    ]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("tokenizer", ["whitespace", "characters"])
@pytest.mark.parametrize("seed", range(4))
def test_repeat_rates_match_brute_force_search(tokenizer, seed, monkeypatch):
    monkeypatch.setattr("lmtrain.data.statistics._HASH_CHUNK_TOKENS", 50)
    rng, ngram_length = random.Random(seed), {"whitespace": 8, "characters": 64}[tokenizer]
    train = " ".join(rng.choices("abc", k=900))
    excerpts = [train[start : start + rng.randrange(150)] for start in range(0, 1700, 200)]
    write_files({"t/train": train, "t/valid": " d ".join(excerpts), "t/test": "a b"})
    corpus = load_source("t", tokenizer=tokenizer)
    train_tokens, held_out = decode_split(corpus, "train"), decode_split(corpus, "valid")
    train_ngrams = {
        tuple(train_tokens[i : i + ngram_length])
        for i in range(len(train_tokens) - ngram_length + 1)
    }
    starts = [
        i for i in range(len(held_out)) if tuple(held_out[i : i + ngram_length]) in train_ngrams
    ]
    covered_indices = {start + i for start in starts for i in range(ngram_length)}
    assert covered_indices
    assert compute_repeat_rates(corpus) == {
        "valid": len(covered_indices) / len(held_out),
        "test": 0,
    }


def test_ngram_cache_distinguishes_vocabularies_with_identical_ids():
    results = []
    for word in ("a", "!", "<unk>"):
        write_files({f"t/{split}": f"{word} " * 9 + "z" for split in ("train", "valid", "test")})
        corpus = load_source("t", eos=False)
        assert corpus.splits["train"].ids.tolist() == [0] * 9 + [1]
        results.append(
            (compute_repeat_rates(corpus)["test"], len(compute_training_sketch(corpus, [])))
        )
    assert results == [(1, 2), (1, 0), (0, 2)]


def test_repeat_rates_exclude_unk_ngrams():
    write_files(
        {"t/train": "a " * 9 + "<unk> " * 9, "t/valid": "b c d e f g h i j", "t/test": "a " * 9}
    )
    assert compute_repeat_rates(load_source("t", eos=False)) == {"valid": 0, "test": 1}


@pytest.mark.parametrize("copy_count", [2, 4])
def test_prepare_with_duplicated_text_warns(run_cli, copy_count):
    write_files({"book.txt": (write_wrapped_text("book.txt") + "\n") * copy_count})
    assert "Warning: " in run_cli(f"{PREPARE_COMMAND} data.source=book.txt").out
    write_wrapped_text("book.txt")
    stdout = run_cli(f"{PREPARE_COMMAND} data.source=book.txt").out
    assert "0.0% of valid and 0.0% of test tokens are in 8-grams" in stdout
