"""Input text for the benchmarks: synthetic corpora and sampled sentences."""

import random
from typing import NamedTuple

import numpy as np

WIKITEXT_103_TOKEN_COUNT = 103_000_000
_WIKITEXT_103_VOCAB_SIZE = 267_735
_WORDS_PER_LINE = 100
_HELD_OUT_TOKEN_COUNT = 50_000
_TOKENS_PER_BLOCK = 1_000_000


class ZipfCorpus(NamedTuple):
    """Random text with WikiText-103's vocabulary size, and frequencies proportional to 1/rank."""

    token_count: int
    line_terminator: str = "\n"

    def get_path(self, parent_directory):
        return parent_directory / f"zipf-{self.token_count}-{ord(self.line_terminator)}"

    def write_splits(self, parent_directory):
        """Write the three splits, unless an earlier job has written them."""
        directory = self.get_path(parent_directory)
        if directory.exists():
            return
        directory.mkdir()
        digits_to_letters = str.maketrans("0123456789", "etaoinshrd")
        regular_words = [
            f"w{rank}".translate(digits_to_letters) for rank in range(_WIKITEXT_103_VOCAB_SIZE - 2)
        ]
        words, generator = np.array([*regular_words, "<unk>"], object), np.random.default_rng(0)
        for split in ("train", "valid", "test"):
            token_count = self.token_count if split == "train" else _HELD_OUT_TOKEN_COUNT
            with (directory / f"{split}.txt").open("w", encoding="utf-8") as file:
                for start in range(0, token_count, _TOKENS_PER_BLOCK):
                    line_count = min(token_count - start, _TOKENS_PER_BLOCK) // _WORDS_PER_LINE
                    exponents = generator.random((line_count, _WORDS_PER_LINE))
                    ranks = ((len(words) + 1) ** exponents).astype(int) - 1
                    file.writelines(" ".join(row) + self.line_terminator for row in words[ranks])
                if split == "train":  # every word occurs twice, to satisfy data.min_freq
                    file.writelines([" ".join(words) + "\n"] * 2)


def sample_sentences(corpus, sentence_count):
    """Return lists of token ids from the training split, each ending with a period."""
    ids = corpus.splits["train"].ids
    end_indices = np.flatnonzero(ids == corpus.vocabulary.ids["."]) + 1
    eos_id = corpus.vocabulary.ids.get("<eos>")
    sentences = random.Random(0).choices(np.split(ids, end_indices)[:-1], k=sentence_count)
    return [
        [token_id for token_id in sentence.tolist() if token_id != eos_id] for sentence in sentences
    ]
