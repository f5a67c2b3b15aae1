import json
import os
import random
import signal
import textwrap
from pathlib import Path

import pytest
import torch

from lmtrain.config.resolution import restore_config
from lmtrain.data.corpus import Split
from lmtrain.models.language_model import build_model

REPOSITORY_ROOT = Path(__file__).parents[1]
VOCAB_SIZE = 40
_SYLLABLES = ["la", "mé", "to", "ri", "ñu", "ka", "so", "vi", "de", "pü"]
ATTENTION_KINDS = ["relative", "learned_relative", "absolute", "learned_absolute", "rotary"]
# The model and training features that wt2.yaml enables.
RECIPE_MODEL_OVERRIDES = (
    "model.attention=rotary model.pre_lnorm=true model.final_norm=true model.copy_len=9 "
    "model.embed_scale=2"
)
RECIPE_OVERRIDES = (
    f"{RECIPE_MODEL_OVERRIDES} model.unigram_init=true optimizer.kind=muon scheduler.kind=linear "
    "train.average=0.3"
)
REGULARIZATION_OVERRIDES = (
    "model.edge_dropout=0.2 model.word_dropout=0.2 model.segment_dropout=true"
)
REQUIRES_GPU = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU"),
]

REQUIRES_POSIX = pytest.mark.skipif(os.name != "posix", reason="requires POSIX")

TINY_CONFIG_YAML = """\
data: {source: corpus}
model: {n_layer: 2, n_head: 2, d_model: 16, d_inner: 24, mem_len: 6, cutoffs: [5, 12], div_val: 2}
optimizer: {lr: 1e-2}
train: {batch_size: 8, bptt: 8, max_step: 12, log_interval: 4, device: cpu}
"""


class SimulatedKillError(BaseException):
    """Simulates SIGKILL, after which no checkpoint can be saved."""


def simulate_kill(*_):
    raise SimulatedKillError


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def read_directory_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def write_corpus(directory, seed=0):
    """Write lines of five consecutively numbered words. An epoch of tiny.yaml is 10 steps."""
    rng = random.Random(seed)
    directory.mkdir(parents=True)
    for split, line_count in (("train", 101), ("valid", 21), ("test", 23)):
        starts = [rng.randrange(20) for _ in range(line_count)]
        text = "".join(" ".join(f"w{start + i}" for i in range(5)) + "\n" for start in starts)
        (directory / f"{split}.txt").write_text(text)
    return directory


def build_split(ids, start_id, unknown_id):
    return Split("test", ids, start_id, unknown_id, summary={})


def generate_paragraphs(paragraph_count, seed=0):
    """Return paragraphs of synthetic words whose frequencies are log-uniform."""
    rng = random.Random(seed)

    def generate_word():
        return "".join(_SYLLABLES[int(digit)] for digit in str(int(3000 ** rng.random())))

    def generate_sentence():
        return " ".join(generate_word() for _ in range(rng.randrange(4, 25))).capitalize() + "."

    def generate_paragraph():
        return " ".join(generate_sentence() for _ in range(rng.randrange(1, 7)))

    return [generate_paragraph() for _ in range(paragraph_count)]


def write_wrapped_text(path, paragraph_count=150, seed=0):
    """Write hard-wrapped paragraphs, separated by blank lines, to `path`. Return the text."""
    text = "\n\n".join(map(textwrap.fill, generate_paragraphs(paragraph_count, seed))) + "\n"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return text


def build_small_model(*overrides):
    """Return a seeded model and its config. Large weights amplify any error in the outputs."""
    defaults = {"n_layer": 2, "n_head": 2, "d_model": 16, "d_inner": 24, "init_std": 0.3}
    settings = {f"model.{name}": value for name, value in defaults.items()}
    config = restore_config(settings | {"model.proj_init_std": 0.3}, overrides)
    torch.manual_seed(0)
    return build_model(config.model, VOCAB_SIZE, config.train.bptt), config


def read_metrics(directory, split=None):
    lines = Path(directory, "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if split in (None, record["split"])]


def load_weights(path):
    return torch.load(path, "cpu", weights_only=True)["weights"]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_runs_identical(actual, expected):
    for name in ("last.pt", "best.pt"):
        assert_identical(load_weights(f"{actual}/{name}"), load_weights(f"{expected}/{name}"))
    zeroed_timings = {"seconds": 0, "tokens_per_second": 0}
    actual_records = [record | zeroed_timings for record in read_metrics(actual)]
    expected_records = [record | zeroed_timings for record in read_metrics(expected)]
    assert actual_records == expected_records


def assert_runs_close(actual, expected, tolerance=1e-5):
    """Compare two run directories, allowing rounding errors up to `tolerance`."""
    record_pairs = zip(read_metrics(actual), read_metrics(expected), strict=True)
    for actual_record, expected_record in record_pairs:
        keys = actual_record.keys() & {"step", "tokens", "loss", "grad_norm"}
        assert {key: actual_record[key] for key in keys} == pytest.approx(
            {key: expected_record[key] for key in keys}, rel=tolerance
        )
    torch.testing.assert_close(
        load_weights(f"{actual}/last.pt"),
        load_weights(f"{expected}/last.pt"),
        rtol=0,
        atol=10 * tolerance,
    )
