"""Measure lmtrain on each task. torch is imported lazily, since `prepare` must run without it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

import lmtrain
from bench.corpora import sample_sentences
from bench.timing import Measurement, acquire_timing_lock
from bench.workloads import SENTENCES_PER_STEP, WORDS_PER_STEP, merge_overrides

# Only train.max_step ends the run, which validates and saves once. Time spent waiting for the
# lock would otherwise count toward train.max_minutes.
_SHORT_RUN_OVERRIDES = [
    "train.epochs=null",
    "train.max_minutes=null",
    "train.eval_interval=1000000",
    "train.checkpoint_minutes=1000000",
    "eval.max_steps=1",
]
_WARMUP_PATTERN = re.compile(r"The training step is .* That took ([\d.]+) s\.")
_FALLBACK_MARKER = "failed, so training continues"


def measure_train(job):
    factor = job.cuda_step_factor if job.select_device().type == "cuda" else 1
    overrides = [
        f"train.max_step={factor * job.step_count}",
        f"train.log_interval={factor * job.warmup_step_count}",
        f"train.compile={resolve_compile(job, job.select_device())}",
    ]
    with tempfile.TemporaryDirectory(dir=job.directory) as run_directory:
        _train_model(job, overrides, run_directory)
        return read_training_measurement(Path(run_directory))


def resolve_compile(job, device):
    """Resolve `train.compile` for the config's own limits, not the benchmark's step count."""
    from lmtrain.data.batching import BatchIterator
    from lmtrain.training.setup import resolve_compile_setting
    from lmtrain.training.state import TrainingLimits

    config, corpus = job.load_config(), job.load_corpus()
    steps_per_epoch = len(BatchIterator(corpus.splits["train"], config))
    max_steps = TrainingLimits.from_config(config.train, steps_per_epoch).max_steps
    return resolve_compile_setting(config, device, len(corpus.vocabulary), max_steps).train.compile


def read_training_measurement(run_directory):
    """Sum the train records after the first, which covers the warm-up steps, and parse the log."""
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    _, *timed_records = (record for record in records if record["split"] == "train")
    log = (run_directory / "train.log").read_text(encoding="utf-8")
    warmup_match = _WARMUP_PATTERN.search(log)
    return Measurement(
        sum(record["tokens"] for record in timed_records),
        sum(record["tokens"] / record["tokens_per_second"] for record in timed_records),
        warmup_seconds=float(warmup_match[1]) if warmup_match else None,
        warnings=tuple(line for line in log.splitlines() if _FALLBACK_MARKER in line),
    )


def measure_evaluate(job):
    """Count only the scored tokens, although the time includes the priming of each column."""
    _load_model(job, "eval.max_steps=2").evaluate("valid")  # triggers torch's lazy initialization
    model = _load_model(job, f"eval.max_steps={job.step_count}")
    with acquire_timing_lock(job.lock_path):
        start_time = time.perf_counter()
        return Measurement(model.evaluate("valid").tokens, time.perf_counter() - start_time)


def measure_score(job):
    corpus, model = job.load_corpus(), _load_model(job)
    words = corpus.vocabulary.words
    sentences = sample_sentences(corpus, SENTENCES_PER_STEP * job.step_count)
    lines = [" ".join(words[token_id] for token_id in ids) for ids in sentences]
    model.score(lines[: SENTENCES_PER_STEP * job.warmup_step_count])
    with acquire_timing_lock(job.lock_path):
        start_time = time.perf_counter()
        scores = model.score(lines)
        return Measurement(sum(score.tokens for score in scores), time.perf_counter() - start_time)


def measure_generate(job):
    stream = _load_model(job).stream("", WORDS_PER_STEP * job.step_count, seed=0)
    with acquire_timing_lock(job.lock_path):
        timestamps = [time.perf_counter() for _ in stream][WORDS_PER_STEP * job.warmup_step_count :]
    return Measurement(len(timestamps) - 1, timestamps[-1] - timestamps[0])


def measure_prepare(job):
    """Time all of `lmtrain prepare`, including hashing, caching and duplicate detection."""
    from lmtrain.data.corpus import load_corpus
    from lmtrain.data.statistics import compute_corpus_statistics

    data_config = job.load_config().data
    with (
        tempfile.TemporaryDirectory(dir=job.directory) as cache_directory,
        acquire_timing_lock(job.lock_path),
    ):
        os.environ["LMTRAIN_CACHE"] = cache_directory
        start_time = time.perf_counter()
        token_counts = compute_corpus_statistics(load_corpus(data_config))["tokens"]
        return Measurement(sum(token_counts.values()), time.perf_counter() - start_time)


def measure_start(job):
    """Time `lmtrain train` from its launch to the log line of step 1."""
    with (
        tempfile.TemporaryDirectory(dir=job.directory) as run_directory,
        acquire_timing_lock(job.lock_path),
    ):
        command = [sys.executable, "-m", "lmtrain", "train", "--config", job.config_name]
        command += ["--work-dir", run_directory]
        command += merge_overrides(*job.overrides, "train.log_interval=1")
        start_time = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if "| step 1 |" in line)
            seconds = time.perf_counter() - start_time
            process.kill()
    return Measurement(0, seconds)


def create_inputs(job):
    """Create the untimed inputs: the corpus, its token cache, and a model for inference tasks."""
    if job.synthetic_corpus:
        job.synthetic_corpus.write_splits(job.directory)
    if job.task != "prepare":
        job.load_corpus()
    if job.task in ("evaluate", "score", "generate"):
        # Rare words are slower to generate, and only a trained model samples them at a
        # realistic frequency.
        step_count = 150 if job.task == "generate" else 1
        overrides = [f"train.max_step={step_count}", "scheduler.warmup_step=20"]
        _train_model(job, overrides, _get_model_directory(job))


def _train_model(job, overrides, run_directory):
    """Hold the lock in the training loop, which starts once the step is compiled and captured."""
    from lmtrain.training.trainer import Trainer

    with patch.object(Trainer, "_run_loop", acquire_timing_lock(job.lock_path)(Trainer._run_loop)):
        overrides = merge_overrides(*job.overrides, *_SHORT_RUN_OVERRIDES, *overrides)
        lmtrain.train(job.config_name, overrides, work_dir=run_directory)


def _load_model(job, *overrides):
    device_override = f"train.device={job.select_device().type}"
    return lmtrain.load(_get_model_directory(job), [device_override, *overrides])


def _get_model_directory(job):
    return job.directory / sha256(job.label.encode()).hexdigest()
