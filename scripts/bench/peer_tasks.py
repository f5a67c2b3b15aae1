"""Measure a conventional PyTorch implementation of each task, in one of `PEER_MODES`."""

import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace

import torch

from bench.corpora import sample_sentences
from bench.peer_models import PEER_MODELS
from bench.timing import Measurement, acquire_timing_lock
from bench.workloads import SENTENCES_PER_STEP, WORDS_PER_STEP
from lmtrain.data.sources import resolve_source
from lmtrain.optim.precision import DTYPES

_SENTENCES_PER_BATCH = 50
# Enough to compile without and with memory, and then to warm up, record and replay a CUDA graph.
_COMPILATION_STEP_COUNT = 5


def measure_train(job, mode):
    config, device, precision = job.load_config(), job.select_device(), job.select_precision()
    model = _build_model(job, config.train_context)
    forward = _compile_for_mode(model, mode)
    optimizer = build_optimizer(job, model.parameters(), is_fused=device.type == "cuda")
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    get_batch = _build_batch_getter(job, "train", config.train.batch_size, config.train.bptt)
    memory = None

    def run_step(step_index):
        nonlocal memory
        inputs, targets = get_batch(step_index)
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            loss, memory = forward(inputs, targets, memory)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if config.train.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return targets.numel()

    return _time_steps(job, run_step, *_get_step_counts(job))


@torch.no_grad()
def measure_evaluate(job, mode):
    config = job.load_config()
    context = config.eval_context
    forward = _compile_for_mode(_build_model(job, context).eval(), mode)
    get_batch = _build_batch_getter(job, "valid", config.eval.batch_size, context.bptt)
    memory = None

    def run_step(step_index):
        nonlocal memory
        inputs, targets = get_batch(step_index)
        _, memory = forward(inputs, targets, memory)
        return targets.numel()

    return _time_steps(job, run_step, *_get_step_counts(job))


@torch.no_grad()
def measure_score(job, mode):
    """Score sentences in padded batches, sorted by length, with `mem_len=0`."""
    corpus, device = job.load_corpus(), job.select_device()
    model = _build_model(job, replace(job.load_config().eval_context, mem_len=0)).eval()
    forward = _compile_for_mode(model, mode, dynamic=True)
    boundary_id = corpus.splits["train"].start_id
    sentences = sorted(sample_sentences(corpus, SENTENCES_PER_STEP * job.step_count), key=len)
    timed_batches = [
        sentences[start : start + _SENTENCES_PER_BATCH]
        for start in range(0, len(sentences), _SENTENCES_PER_BATCH)
    ]
    warmup_batches = timed_batches[::5]
    batches = warmup_batches + timed_batches

    def run_step(step_index):
        rows = [torch.tensor([boundary_id, *ids, boundary_id]) for ids in batches[step_index]]
        inputs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
        forward(inputs, inputs.roll(-1, 1), None)
        return sum(len(row) - 1 for row in rows)

    return _time_steps(job, run_step, len(warmup_batches), len(timed_batches))


@torch.no_grad()
def measure_generate(job, mode):
    model = _build_model(job, job.load_config().eval_context).eval()
    predict_next_token = _compile_for_mode(model.predict_next_token, mode)
    token, memory = torch.zeros(1, 1, dtype=torch.long, device=job.select_device()), None

    def run_step(_step_index):
        nonlocal token, memory
        log_probs, memory = predict_next_token(token, memory)
        token = log_probs.exp().multinomial(1)
        return 1

    warmup_count = WORDS_PER_STEP * job.warmup_step_count
    return _time_steps(job, run_step, warmup_count, WORDS_PER_STEP * job.step_count - warmup_count)


def measure_prepare(job, _mode):
    """Count whitespace-separated words in one pass, then build a tensor for each line."""
    paths = [group.path for group in resolve_source(job.load_config().data).file_groups.values()]
    with acquire_timing_lock(job.lock_path):
        start_time = time.perf_counter()
        word_counts = Counter()
        with paths[0].open(encoding="utf-8") as file:
            for line in file:
                word_counts.update([*line.split(), "<eos>"])
        ids = {word: index for index, (word, _) in enumerate(word_counts.most_common())}
        unknown_id, splits = ids["<unk>"], []
        for path in paths:
            with path.open(encoding="utf-8") as file:
                rows = (
                    [ids.get(word, unknown_id) for word in [*line.split(), "<eos>"]]
                    for line in file
                )
                splits.append(torch.cat([torch.tensor(row) for row in rows]))
        return Measurement(sum(map(len, splits)), time.perf_counter() - start_time)


def measure_start(job, _mode):
    """Time `import torch`, the lower bound on the startup time of any program that uses it."""
    command = [sys.executable, "-u", "-c", "import torch; print()"]
    with acquire_timing_lock(job.lock_path):
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            return Measurement(0, time.perf_counter() - start_time)


def build_optimizer(job, parameters, is_fused):
    config = job.load_config().optimizer
    fused = is_fused or None  # False would also disable the default foreach implementation
    if job.peer_kind == "gpt":
        # At AdamW's default learning rate, since optimizer.lr may be tuned for Muon.
        return torch.optim.AdamW(parameters, fused=fused)
    if config.kind == "sgd":
        return torch.optim.SGD(parameters, config.lr, config.momentum, fused=fused)
    if config.kind == "adagrad":  # torch 2.11 has no fused CUDA kernel for it
        return torch.optim.Adagrad(parameters, config.lr)
    optimizer_class = torch.optim.Adam if config.kind == "adam" else torch.optim.AdamW
    return optimizer_class(parameters, config.lr, fused=fused)


def _build_model(job, context):
    torch.manual_seed(0)
    config, vocab_size = job.load_config(), len(job.load_corpus().vocabulary)
    model_class = PEER_MODELS[job.peer_kind or config.model.kind]
    return model_class(config, context, vocab_size).to(job.select_device())


def _compile_for_mode(function, mode, dynamic=None):
    """Wrap `function`, which is called once per step and returns an output and the next memory."""
    if mode == "eager":
        return function
    if mode == "compiled":
        return torch.compile(function, dynamic=dynamic)
    compiled_function = torch.compile(function, dynamic=dynamic, mode="reduce-overhead")

    def run_with_cuda_graphs(*arguments):
        torch.compiler.cudagraph_mark_step_begin()
        output, memory = compiled_function(*arguments)
        # The next replay overwrites the graph's outputs, so the memory must be copied.
        if isinstance(memory, torch.Tensor):
            return output, memory.clone()
        return output, memory and [tensor.clone() for tensor in memory]

    return run_with_cuda_graphs


def _build_batch_getter(job, split_name, column_count, length):
    """Return a function from a step index to [column_count, length] inputs and targets."""
    split = job.load_corpus().splits[split_name]
    row_count = len(split) // column_count
    ids = torch.tensor(split.ids[: row_count * column_count], dtype=torch.long)
    ids = ids.view(column_count, row_count).to(job.select_device())

    def get_batch(step_index):
        start = step_index % ((row_count - 1) // length) * length
        end = start + length
        return ids[:, start:end].contiguous(), ids[:, start + 1 : end + 1].contiguous()

    return get_batch


def _get_step_counts(job):
    """Return the numbers of warm-up steps and timed steps for training or evaluation."""
    min_warmup_count = _COMPILATION_STEP_COUNT if job.select_device().type == "cuda" else 0
    return max(job.warmup_step_count, min_warmup_count), job.step_count - job.warmup_step_count


def _time_steps(job, run_step, warmup_count, timed_count):
    """Time `run_step`, which takes a step index and returns the step's token count.

    Only the steps that compile run without the lock, since they can slow another process's timing.
    """
    synchronize = torch.get_device_module(job.select_device()).synchronize

    def run_steps(start, stop):
        token_count = sum(map(run_step, range(start, stop)))
        synchronize()
        return token_count

    unlocked_count = min(warmup_count, _COMPILATION_STEP_COUNT)
    run_steps(0, unlocked_count)
    with acquire_timing_lock(job.lock_path):
        run_steps(unlocked_count, warmup_count)
        start_time = time.perf_counter()
        token_count = run_steps(warmup_count, warmup_count + timed_count)
        return Measurement(token_count, time.perf_counter() - start_time)
