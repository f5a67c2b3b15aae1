"""The static step against the eager one: replayed as a graph, compiled, and after failures.

On the CPU, the reference ops and a recorded graph stand in for a GPU.
"""

import weakref
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from graph_recorder import record_graph
from helpers import (
    ATTENTION_KINDS,
    RECIPE_OVERRIDES,
    REGULARIZATION_OVERRIDES,
    REQUIRES_GPU,
    assert_runs_close,
    assert_runs_identical,
    read_metrics,
    send_sigint,
)
from torch._dynamo.backends.debugging import aot_eager

from lmtrain.config.resolution import load_config, load_run_config
from lmtrain.data.corpus import load_corpus
from lmtrain.distributed.context import DistributedContext
from lmtrain.inference.evaluation import evaluate_split
from lmtrain.models.pointers import NeuralCache
from lmtrain.ops import dispatch
from lmtrain.optim.optimizers import Optimizer
from lmtrain.runs.directory import RunDirectory
from lmtrain.training import cuda_graph, executor
from lmtrain.training import trainer as trainer_module
from lmtrain.training.setup import resolve_compile_setting
from lmtrain.training.state import TrainingState
from lmtrain.training.trainer import Trainer

TRAIN = "train --config tiny.yaml --work-dir"
# The memory and the copy head fill over several steps. Step 10 ends the epoch with a short batch.
# The weights are large enough for an error in attention to change the loss.
BASE = (
    "model.dropout=0 model.init_std=0.2 model.proj_init_std=0.3 optimizer.kind=sgd "
    "optimizer.lr=0.3 train.max_step=14"
)
XL = "model.mem_len=20"
RECIPE = f"{XL} {RECIPE_OVERRIDES} model.copy_len=30 optimizer.lr=0.002"
MODELS = {
    **{kind: f"{XL} model.attention={kind}" for kind in ATTENTION_KINDS},
    "transformer": "model.kind=transformer model.cutoffs=[] model.tied=false",
    "transformer-copy": "model.kind=transformer model.copy_len=11 model.pre_lnorm=true",
    "odd-sizes": "model.d_model=15 model.d_head=5 model.d_inner=21 model.copy_len=5",
    "same-length": f"{XL} model.attention=rotary model.same_length=true model.ext_len=2",
    "no-memory": "model.attention=absolute model.mem_len=0",
    "recipe": RECIPE,
}
VARIANTS = {
    **MODELS,
    "chunks": f"{RECIPE} train.batch_chunk=3",
    "context-dropout": f"{RECIPE} model.context_dropout=0.4",
    "momentum": "optimizer.momentum=0.9 optimizer.lr=0.05 train.clip=0",
    # Relative attention has gradients near 0, whose rounding errors Adam would amplify.
    "adam": "model.attention=rotary optimizer.kind=adam optimizer.lr=1e-3",
    "adamw": "model.attention=rotary optimizer.kind=adamw optimizer.lr=1e-3",
}
TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 5e-3}
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


class Trace(NamedTuple):
    metrics: torch.Tensor  # [steps, 2]
    weight_changes: torch.Tensor
    eager_steps: list[int]
    log: str


def build_trainer(overrides):
    by_key = {override.partition("=")[0]: override for override in overrides.split()}
    config = load_config("tiny.yaml", by_key.values())
    state = TrainingState(config, load_corpus(config.data), DistributedContext())
    return Trainer(state, RunDirectory(Path()))


def trace_steps(overrides):
    trainer, lines, eager_steps = build_trainer(f"{BASE} {overrides}"), [], []
    state = trainer.state

    def flatten_weights():
        weights = [*state.model.parameters(), *state.evaluated_model.parameters()]
        return torch.cat([weight.detach().flatten().cpu() for weight in weights])

    def build_chunks(parts):
        eager_steps.append(state.progress.step)
        return executor.StepExecutor._build_chunks(state.executor, parts)

    initial_weights = flatten_weights()
    state.executor.prepare_static_step(state.batches, lines.append)
    state.executor._build_chunks = build_chunks
    while not state.has_ended:
        trainer._run_step()
    metrics = torch.stack([metrics for metrics, _ in trainer._pending_metrics]).cpu()
    return Trace(metrics, flatten_weights() - initial_weights, eager_steps, "\n".join(lines))


def assert_traces_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.metrics[:, 0], expected.metrics[:, 0], rtol=tolerance, atol=0)
    torch.testing.assert_close(
        actual.metrics, expected.metrics, rtol=5 * tolerance, atol=0, equal_nan=True
    )
    error = (actual.weight_changes - expected.weight_changes).norm()
    assert error < 10 * tolerance * expected.weight_changes.norm()


@pytest.fixture
def use_gpu_path(monkeypatch, device):
    """Return a function that switches to the path of a GPU, and returns the device's override."""

    def switch():
        if device == "cpu":
            monkeypatch.setattr(dispatch, "should_use_cpu_kernel", lambda _: False)
            monkeypatch.setattr(cuda_graph, "supports_cuda_graphs", lambda _: True)
            monkeypatch.setattr(cuda_graph, "capture_cuda_graph", record_graph)
        return f"train.device={device}"

    return switch


@pytest.fixture
def compiled_graphs(monkeypatch, device):
    """The graphs that are compiled. On the CPU they are only traced, which needs no compiler."""
    graphs = []

    def compile_graph(graph, inputs):
        graphs.append(graph)
        return (
            torch._dynamo.lookup_backend("inductor")(graph, inputs)
            if device == "cuda"
            else aot_eager(graph, inputs)
        )

    set_compile_backend(monkeypatch, compile_graph)
    return graphs


def set_compile_backend(monkeypatch, backend):
    torch.compiler.reset()
    compile_region = partial(torch.compile, dynamic=False, fullgraph=True, backend=backend)
    monkeypatch.setattr(dispatch, "_compile_region", compile_region)


@pytest.mark.parametrize(
    ("variant", "precision"),
    [
        *product(VARIANTS, ["fp32"]),
        *product(["relative", "transformer", "odd-sizes", "chunks", "adam"], ["bf16", "fp16"]),
    ],
)
def test_graph_replay_matches_eager_cpu_step(variant, precision, use_gpu_path):
    expected = trace_steps(f"{VARIANTS[variant]} train.precision=fp32")
    scale = "train.loss_scale=256" * (precision == "fp16")
    actual = trace_steps(
        f"{VARIANTS[variant]} train.precision={precision} {scale} {use_gpu_path()}"
    )
    assert "is a CUDA graph" in actual.log
    assert actual.eager_steps == ([1, 10, 11] if "ext_len" in VARIANTS[variant] else [10])
    assert_traces_close(actual, expected, TOLERANCES[precision])


@pytest.mark.parametrize("variant", ["relative", "transformer", "chunks"])
def test_graph_replay_draws_same_dropout_masks_as_eager_step(variant, use_gpu_path):
    overrides = f"{VARIANTS[variant]} {REGULARIZATION_OVERRIDES} model.dropout=0.2"
    overrides += f" train.precision=fp32 {use_gpu_path()}"
    actual, expected = trace_steps(overrides), trace_steps(f"{overrides} train.cuda_graph=false")
    assert (len(actual.eager_steps), len(expected.eager_steps)) == (1, 14)
    assert_traces_close(actual, expected, TOLERANCES["fp32"])


def test_graph_replay_skips_overflowing_steps_and_lowers_loss_scale(use_gpu_path, monkeypatch):
    monkeypatch.setattr("lmtrain.optim.precision._INITIAL_DYNAMIC_SCALE", 2.0**20)
    overrides = f"{RECIPE} train.precision=fp16 {use_gpu_path()}"
    actual, expected = trace_steps(overrides), trace_steps(f"{overrides} train.cuda_graph=false")
    assert actual.metrics[[0, -1], 1].isfinite().tolist() == [False, True]
    assert_traces_close(actual, expected, TOLERANCES["fp16"])


def test_batch_above_cluster_capacity_takes_eager_step(use_gpu_path, monkeypatch):
    expected = trace_steps(RECIPE)
    monkeypatch.setattr(executor, "_CAPACITY_SAMPLE_COUNT", 1)
    monkeypatch.setattr(executor, "ALIGNMENT", 1)
    actual = trace_steps(f"{RECIPE} train.precision=fp32 {use_gpu_path()}")
    assert 1 < len(actual.eager_steps) < 14
    assert_traces_close(actual, expected, TOLERANCES["fp32"])


def test_variable_length_batches_alternate_between_graph_and_eager_step(use_gpu_path):
    expected = trace_steps(f"{RECIPE} train.varlen=true")
    actual = trace_steps(f"{RECIPE} train.varlen=true train.precision=fp32 {use_gpu_path()}")
    assert 1 < len(actual.eager_steps) < 14
    assert_traces_close(actual, expected, TOLERANCES["fp32"])


@pytest.mark.parametrize("device", ["cpu"])
def test_recorded_graph_exposes_baked_in_learning_rate(use_gpu_path, monkeypatch):
    expected, step, baked_in = trace_steps(""), Optimizer.step, torch.tensor(0.3)
    monkeypatch.setattr(Optimizer, "step", lambda optimizer, _: step(optimizer, baked_in))
    with pytest.raises(AssertionError):
        assert_traces_close(trace_steps(use_gpu_path()), expected, TOLERANCES["fp32"])


@pytest.mark.parametrize("variant", MODELS)
def test_regions_compile_whole_and_once_for_all_layers(variant, use_gpu_path, compiled_graphs):
    overrides = f"{MODELS[variant]} model.n_layer=3"
    expected = trace_steps(overrides)
    actual = trace_steps(f"{overrides} train.compile=true train.precision=bf16 {use_gpu_path()}")
    assert "is compiled and a CUDA graph" in actual.log
    assert_traces_close(actual, expected, TOLERANCES["bf16"])
    # The embedding, the positions, the layer and the loss. An absolute first layer differs.
    expected_count = 4 + ("copy_len" in overrides) + ("attention=absolute" in overrides)
    assert len(compiled_graphs) == expected_count


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("overrides", [RECIPE, "model.sample_softmax=4 model.tied=false"])
def test_compiled_layers_work_with_cpu_kernels(overrides, compiled_graphs):
    actual = trace_steps(f"{overrides} train.compile=true")
    assert ("is compiled." in actual.log, len(compiled_graphs)) == (True, 2)
    assert_traces_close(actual, trace_steps(overrides), TOLERANCES["fp32"])


@pytest.mark.usefixtures("compiled_graphs")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_static_run_with_dropout_resumes(
    is_compiled, run_cli, use_gpu_path, after_step_callbacks, device
):
    overrides = f"{RECIPE_OVERRIDES} model.dropatt=0.1 train.compile={is_compiled}"
    overrides += f" train.precision={'bf16' if device == 'cpu' else 'fp32'} {use_gpu_path()}"
    assert "CUDA graph. That took" in run_cli(f"{TRAIN} uninterrupted {overrides}").err
    after_step_callbacks[5] = send_sigint
    run_cli(f"{TRAIN} run {overrides}", expected_status=130)
    assert "CUDA graph. That took" in run_cli("resume --restart-dir run").err
    assert_runs_close("run", "uninterrupted", tolerance=0 if device == "cpu" else 1e-3)


def test_compilation_failure_is_logged_and_training_continues(use_gpu_path, monkeypatch):
    def fail_to_compile(*_):
        raise RuntimeError("no compiler")

    overrides = f"{RECIPE} model.dropout=0.2 train.precision=fp32 {use_gpu_path()}"
    set_compile_backend(monkeypatch, fail_to_compile)
    actual = trace_steps(f"{overrides} train.compile=true")
    assert "Compilation failed" in actual.log
    assert "no compiler" in actual.log
    assert "is a CUDA graph" in actual.log
    assert_traces_close(actual, trace_steps(overrides), TOLERANCES["fp32"])


def test_capture_failure_is_logged_and_training_continues(use_gpu_path, monkeypatch):
    overrides = f"{RECIPE} model.dropout=0.2 train.precision=fp32 {use_gpu_path()}"
    expected, step = trace_steps(overrides), Optimizer.step
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "step", lambda self, rate: step(self, rate * 0 + rate.item()))
        actual = trace_steps(overrides)
    assert "CUDA graph capture failed" in actual.log
    assert len(actual.eager_steps) == 14
    assert_traces_close(actual, expected, TOLERANCES["fp32"])
    assert "is a CUDA graph" in trace_steps(overrides).log


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=REQUIRES_GPU)])
def test_graph_is_released_if_it_leaves_too_little_memory(use_gpu_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 0))
    actual = trace_steps(use_gpu_path())
    assert "leaves only 0.0 GB" in actual.log
    assert len(actual.eager_steps) == 14


@pytest.mark.parametrize("device", ["cpu"])
def test_failed_graph_is_freed_before_first_step(use_gpu_path, monkeypatch):
    overrides, references = use_gpu_path(), []

    def fail_to_capture(_):
        pool = torch.empty(1)
        references.append(weakref.ref(pool))
        error = MemoryError("too large")  # its traceback refers back to this frame
        raise error

    monkeypatch.setattr(cuda_graph, "capture_cuda_graph", fail_to_capture)
    state = build_trainer(overrides).state
    state.executor.prepare_static_step(state.batches, print)
    assert [reference() for reference in references] == [None]


def test_adagrad_is_captured_where_torch_has_fused_kernel(use_gpu_path, device):
    overrides = "model.attention=rotary optimizer.kind=adagrad optimizer.lr=0.003"
    expected = trace_steps(overrides)
    actual = trace_steps(f"{overrides} train.precision=fp32 {use_gpu_path()}")
    is_fused = device == "cpu" or torch.__version__ >= "2.13"
    assert ("is a CUDA graph" if is_fused else "optimizer.kind=adagrad") in actual.log
    assert_traces_close(actual, expected, TOLERANCES["fp32"])


def test_sampled_softmax_is_named_as_obstacle_to_capture(use_gpu_path):
    expected = trace_steps("model.sample_softmax=4")
    actual = trace_steps(f"model.sample_softmax=4 train.precision=fp32 {use_gpu_path()}")
    assert "cannot capture the varying shapes of model.sample_softmax" in actual.log
    assert_traces_close(actual, expected, TOLERANCES["fp32"])


@pytest.mark.parametrize("variant", [*MODELS, "chunks", "adam"])
def test_step_and_evaluation_read_no_value_from_meta_device(variant, monkeypatch):
    """Meta tensors have no values, so any read raises an error."""
    monkeypatch.setattr(DistributedContext, "initialize_device", lambda *_: torch.device("meta"))
    for optimizer in (torch.optim.Adam, torch.optim.SGD):
        monkeypatch.setitem(optimizer.__init__.__globals__, "_device_dtype_check_for_fused", id)
    for name in ("_fused_sgd_", "_fused_adam_", "_fused_adamw_"):  # which have no meta kernels
        monkeypatch.setattr(torch, name, lambda *_, **__: None)
    trainer = build_trainer(f"{BASE} {VARIANTS[variant]} model.dropout=0.1 model.word_dropout=0.1")
    state, finished_batches = trainer.state, []
    for _ in range(11):  # into the second epoch
        trainer._run_step()
    with pytest.raises(NotImplementedError, match="meta tensor"):
        trainer._flush_pending_metrics()
    arguments = state.model, state.corpus.splits["train"], state.config, None
    with pytest.raises(NotImplementedError, match="meta tensor"):
        evaluate_split(*arguments, lambda: finished_batches.append(1), NeuralCache(5, 4.0, 0.1))
    assert len(finished_batches) >= 7  # the error came from the final read


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("variant", [pytest.param(name, marks=REQUIRES_GPU) for name in VARIANTS])
def test_cuda_step_never_synchronizes(variant, precision):
    trainer = build_trainer(
        f"{BASE} {VARIANTS[variant]} train.device=cuda train.precision={precision}"
    )
    trainer.state.executor.prepare_static_step(trainer.state.batches, print)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(11):
            trainer._run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    trainer._flush_pending_metrics()
    assert trainer.state.metric_accumulator.step_count == 11


@pytest.mark.parametrize("overrides", ["", "train.precision=fp16 train.loss_scale=1e6"])
def test_deferred_metric_reads_change_no_result(
    run_cli, monkeypatch, after_step_callbacks, overrides
):
    overrides += " train.max_step=25 train.log_interval=7"
    run_cli(f"{TRAIN} immediate {overrides}")
    monkeypatch.setitem(trainer_module._MAX_PENDING_STEPS, "cpu", 3)
    after_step_callbacks[12] = send_sigint
    run_cli(f"{TRAIN} deferred {overrides}", expected_status=130)
    run_cli("resume --restart-dir deferred")
    assert_runs_identical("deferred", "immediate")
    assert any(r.get("skipped_steps") for r in read_metrics("deferred")) == ("fp16" in overrides)


@pytest.mark.parametrize(
    ("name", "overrides", "device_type", "step_count", "expected"),
    [
        ("wt2-gpu", "", "cuda", 12_750, True),
        ("wt2-gpu", "", "cuda", 100, False),
        ("wt2-gpu", "", "cpu", 12_750, False),
        ("wt2-gpu", "train.max_minutes=0.5", "cuda", None, False),
        ("wt2", "train.max_minutes=5", "cuda", None, True),
        ("wt2", "", "cuda", 2000, False),
        ("wt2", "", "cuda", 25_000, True),
        ("wt2", "train.varlen=true", "cuda", 25_000, False),
        ("wt2", "train.compile=true", "cpu", 1, True),
        ("wt103-base", "train.compile=false", "cuda", 200_000, False),
    ],
)
def test_auto_compiles_only_long_gpu_runs(name, overrides, device_type, step_count, expected):
    config = load_config(name, overrides.split())
    resolved = resolve_compile_setting(config, torch.device(device_type), 33_278, step_count)
    assert resolved.train.compile is expected


def test_run_saves_resolved_compile_setting(run_cli, after_step_callbacks):
    after_step_callbacks[3] = send_sigint
    run_cli(f"{TRAIN} run", expected_status=130)
    assert load_run_config(Path("run/config.yaml")).train.compile is False
    assert "Resuming after step 3" in run_cli(f"{TRAIN} run").err
    run_cli("resume --restart-dir run train.max_step=13 train.compile=auto")
    assert load_run_config(Path("run/config.yaml")).train.compile is False
    assert torch.load("run/last.pt")["config"]["train.compile"] is False
