"""The throughput that a task would reach if it only computed its required matrix products."""

import time

import numpy as np
import torch

from bench.timing import acquire_timing_lock
from lmtrain.models.clusters import Clusters
from lmtrain.ops.linear import multiply_matrices
from lmtrain.optim.precision import DTYPES

_SAMPLE_COUNT = 11


def measure_roofline(job):
    """Return tokens per second, or None if the task's matrix products are not modeled here."""
    config, is_training = job.load_config(), job.task == "train"
    if job.task not in ("train", "evaluate") or (is_training and config.model.sample_softmax):
        return None
    rate = _measure_multiplication_rate(job)
    return rate / count_multiplications_per_token(config, job.load_corpus(), is_training)


def _measure_multiplication_rate(job):
    """Return multiplications per second in a large product, with torch's or lmtrain's kernel."""
    device = job.select_device()
    size = 2048 if device.type == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device, dtype=DTYPES[job.select_precision()])
    synchronize = torch.get_device_module(device).synchronize

    def time_product(multiply):
        synchronize()
        start_time = time.perf_counter()
        multiply(left, right.T)
        synchronize()
        return time.perf_counter() - start_time

    with acquire_timing_lock(job.lock_path):
        return size**3 / min(
            np.median([time_product(multiply) for _ in range(_SAMPLE_COUNT)])
            for multiply in (torch.mm, multiply_matrices)
        )


def count_multiplications_per_token(config, corpus, is_training):
    """Count a backward pass as two forward passes, or as one if the input needs no gradient."""
    model = config.model
    context = config.train_context if is_training else config.eval_context
    batch_size = config.train.batch_size if is_training else config.eval.batch_size
    pass_count, attention_width = 3 if is_training else 1, model.n_head * model.d_head
    is_relative = model.kind == "transformer_xl" and "relative" in model.attention
    # With a causal mask, the average query attends to half of its own segment.
    mean_key_count = context.mem_len + context.bptt / 2
    layer_cost = pass_count * (
        model.d_model * (4 * attention_width + 2 * model.d_inner)
        + (2 + is_relative) * attention_width * mean_key_count
    )
    if is_training and model.attention != "rotary":
        # After each weight update, the memory's keys, values and distances are projected again.
        projection_cost = 2 * model.d_model * attention_width
        layer_cost += 2 * projection_cost * context.mem_len / context.bptt
        if is_relative and model.attention == "relative":
            layer_cost += projection_cost * context.max_key_count / (batch_size * context.bptt)

    clusters = Clusters(model, len(corpus.vocabulary))
    counts = np.bincount(corpus.splits["train" if is_training else "valid"].ids)
    fractions = [part.sum() / counts.sum() for part in np.split(counts, clusters.starts[1:])]
    projection_width = model.d_model if model.projected else 0
    embedding_cost = projection_width * np.dot(fractions, clusters.widths)
    cluster_costs = np.add(clusters.sizes, projection_width) * clusters.widths
    head_cost = np.dot([1, *fractions[1:]], cluster_costs)
    if model.copy_len:
        # Keys from earlier segments receive no gradient, which saves one of the three passes.
        pass_fraction = min(pass_count, 2) / pass_count
        head_cost += model.d_model**2 + pass_fraction * model.d_model // 2 * model.copy_len
    return model.n_layer * layer_cost + pass_count * (embedding_cost + head_cost)
