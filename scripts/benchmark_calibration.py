"""Measure each run's mean loss by position, in sentences that are scored in isolation.

The sentences are those of the validation split. Example: benchmark_calibration.py runs/a runs/b
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import lmtrain
from lmtrain.config.resolution import load_run_config
from lmtrain.data.corpus import load_corpus

HEADER = "| run | sentences | word 1 | words 1 to 5 | words 6 to 20 |"
WORD_COUNT = 20
SENTENCE_ENDS = {".", "?", "!", "<eos>"}
CLOSING_TOKENS = {'"', "”", "<eos>"}
ABBREVIATIONS = {"Mr", "Mrs", "Dr", "St"}


def find_sentence_starts(words):
    return [
        index
        for index in range(2, len(words) - WORD_COUNT)
        if words[index - 1] in SENTENCE_ENDS
        and words[index - 2] not in ABBREVIATIONS
        and words[index] not in CLOSING_TOKENS
    ]


@torch.no_grad()
def measure_run(path):
    """Score `WORD_COUNT` tokens from each sentence start, as `score` would, and return a row."""
    config, model = load_run_config(path / "config.yaml"), lmtrain.load(path, ["train.device=cpu"])
    corpus = load_corpus(config.data)
    split = corpus.splits["valid"]
    starts = find_sentence_starts([corpus.vocabulary.words[index] for index in split.ids])
    targets = torch.tensor(split.ids[np.add.outer(starts, range(WORD_COUNT))]).long()
    input_ids = torch.nn.functional.pad(targets[:, :-1], (1, 0), value=split.start_id)
    state = model.module.init_state(len(starts), config.eval_context, max_slot_count=0)
    losses = model.module(input_ids, state)[0].compute_token_losses(targets)
    means = (f"{part.mean():.2f}" for part in (losses[:, 0], losses[:, :5], losses[:, 5:]))
    return f"| {path} | {len(starts):,} | {' | '.join(means)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run directories")
    args = parser.parse_args()
    print(HEADER)
    for path in args.runs:
        print(measure_run(path))


if __name__ == "__main__":
    main()
