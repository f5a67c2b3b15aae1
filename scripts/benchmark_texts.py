"""Train text.yaml with its defaults on each text, and compare it with a unigram baseline."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lmtrain.config.resolution import load_run_config
from lmtrain.data.corpus import load_corpus

HEADER = (
    "| text | tokens | vocabulary size | steps | test perplexity | unigram perplexity "
    "| unknown rate | time |"
)


def compute_unigram_perplexity(corpus):
    """Return the test perplexity. Add-one smoothing covers an <unk> that is absent in training."""
    counts = np.bincount(corpus.splits["train"].ids, minlength=len(corpus.vocabulary)) + 1
    return np.exp(-np.log(counts / counts.sum())[corpus.splits["test"].ids].mean())


def benchmark_text(source, *overrides):
    """Train on the path `source` with `overrides`, and return its table row."""
    with tempfile.TemporaryDirectory() as run_directory:
        command = [sys.executable, "-m", "lmtrain", "train", "--config", "text.yaml", *overrides]
        start_time = time.perf_counter()
        subprocess.check_output([*command, f"data.source={source}", "--work-dir", run_directory])
        minutes, seconds = divmod(round(time.perf_counter() - start_time), 60)
        test_record = json.loads(Path(run_directory, "metrics.jsonl").read_text().splitlines()[-1])
        corpus = load_corpus(load_run_config(Path(run_directory, "config.yaml")).data)
    return (
        f"| {Path(source).name} | {len(corpus.splits['train']):,} | {len(corpus.vocabulary):,} | "
        f"{test_record['step']:,} | {test_record['perplexity']:.1f} | "
        f"{compute_unigram_perplexity(corpus):.1f} | {test_record['unknown_rate']:.2%} | "
        f"{minutes}:{seconds:02} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "texts", nargs="+", help="a path and any key=value overrides, as one argument"
    )
    args = parser.parse_args()
    print(HEADER, flush=True)
    for argument in args.texts:
        print(benchmark_text(*shlex.split(argument)), flush=True)


if __name__ == "__main__":
    main()
