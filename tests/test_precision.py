"""Mixed precision: accuracy, loss scaling and the automatic choice of dtype."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ATTENTION_KINDS, load_weights, read_metrics

from lmtrain.config.resolution import load_config
from lmtrain.models.language_model import LanguageModel
from lmtrain.models.output import ModelOutput
from lmtrain.optim.precision import Precision, select_precision
from lmtrain.training.executor import StepExecutor

TRAIN = "train --config tiny.yaml --work-dir"
# The replay of a CUDA graph would bypass the patches of `inject_overflow`.
TRAIN_FP16 = f"{TRAIN} run train.precision=fp16 train.log_interval=1 train.cuda_graph=false"
pytestmark = pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")


def read_training_metric(name, directory="run"):
    return [record[name] for record in read_metrics(directory, "train")]


def inject_overflow(monkeypatch, overflow_step, phase):
    """Make `overflow_step` overflow in `phase`, which is "forward" or "backward"."""
    original_run_step, original_forward = StepExecutor.run_step, LanguageModel.forward
    original_compute_losses = ModelOutput.compute_loss_terms

    def forward_with_infinite_memory(*arguments, **options):
        output, state = original_forward(*arguments, **options)
        layer_memory = [memory * torch.inf for memory in state.layer_memory]
        return output, replace(state, layer_memory=layer_memory)

    def compute_overflowing_losses(*arguments):
        losses, softmax_losses = original_compute_losses(*arguments)
        if phase == "forward":
            return losses * torch.inf, softmax_losses
        losses.register_hook(lambda gradient: gradient * 1e9)
        return losses, softmax_losses

    def run_step(executor, batch, step, learning_rate):
        with monkeypatch.context() as patch:
            if step == overflow_step:
                patch.setattr(ModelOutput, "compute_loss_terms", compute_overflowing_losses)
                if phase == "forward":
                    patch.setattr(LanguageModel, "forward", forward_with_infinite_memory)
            return original_run_step(executor, batch, step, learning_rate)

    monkeypatch.setattr(StepExecutor, "run_step", run_step)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "overrides",
    [
        *(f"model.attention={attention}" for attention in ATTENTION_KINDS),
        "model.kind=transformer model.cutoffs=[] model.div_val=1",
        "model.sample_softmax=4 model.d_head=5",
    ],
)
def test_half_precision_training_metrics_are_close_to_fp32(run_cli, precision, overrides, device):
    overrides += f" train.device={device} model.dropout=0 optimizer.kind=sgd optimizer.lr=0.3"
    run_cli(f"{TRAIN} fp32 train.precision=fp32 {overrides}")
    scale_override = "train.loss_scale=128" if precision == "fp16" else ""
    output = run_cli(f"{TRAIN} run train.precision={precision} {scale_override} {overrides}")
    assert f"on {device} ({precision})" in output.err
    assert read_training_metric("loss") != read_training_metric("loss", "fp32")
    for name, tolerance in (("loss", 3e-3), ("grad_norm", 0.05)):
        expected = read_training_metric(name, "fp32")
        assert read_training_metric(name) == pytest.approx(expected, rel=tolerance)
    assert {weight.dtype for weight in load_weights("run/last.pt").values()} == {torch.float32}
    cpu_result = json.loads(run_cli("eval --ckpt run --json train.device=cpu").out)
    assert cpu_result["loss"] == pytest.approx(read_metrics("run", "test")[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_overflow_skips_one_step_and_halves_dynamic_scale(run_cli, monkeypatch, phase, device):
    inject_overflow(monkeypatch, 5, phase)
    output = run_cli(f"{TRAIN_FP16} train.device={device}")
    assert read_training_metric("skipped_steps") == [0] * 4 + [1] + [0] * 7
    assert read_training_metric("loss_scale") == [2**16] * 4 + [2**15] * 8
    assert read_training_metric("grad_norm")[4] is None
    losses = read_training_metric("loss")
    assert (losses[4] is None) == (phase == "forward")
    assert losses[-1] < losses[3]
    assert "| loss scale 32768 | skipped 1\n" in Path("run/train.log").read_text()
    assert "skipped 1 of them" in output.err


def test_overflow_leaves_static_scale_unchanged(run_cli, monkeypatch):
    inject_overflow(monkeypatch, 5, "backward")
    run_cli(f"{TRAIN_FP16} train.loss_scale=128")
    assert set(read_training_metric("loss_scale")) == {128}
    assert sum(read_training_metric("skipped_steps")) == 1


def test_overflow_in_every_step_fails_and_names_loss_scale(run_cli):
    output = run_cli(f"{TRAIN_FP16} train.loss_scale=1e30 train.max_step=99", expected_status=1)
    assert "train.loss_scale" in output.err


def test_resume_restores_loss_scale_unless_overridden(run_cli, monkeypatch):
    inject_overflow(monkeypatch, 5, "backward")
    run_cli(TRAIN_FP16)
    run_cli("resume --restart-dir run train.max_step=13")
    run_cli("resume --restart-dir run train.max_step=14 train.loss_scale=4")
    run_cli("resume --restart-dir run train.max_step=15 train.loss_scale=dynamic")
    run_cli("resume --restart-dir run train.max_step=16 train.precision=fp32")
    loss_scales = [record.get("loss_scale") for record in read_metrics("run", "train")[-4:]]
    assert loss_scales == [2**15, 4, 2**16, None]


def test_dynamic_scale_doubles_after_2000_finite_steps_across_resume():
    original, resumed = (Precision("fp16", "dynamic", torch.device("cpu")) for _ in range(2))
    has_overflow = torch.tensor(False)
    for _ in range(1999):
        original.update_scale(has_overflow)
    resumed.load_state_dict(original.state_dict())
    resumed.update_scale(has_overflow)
    assert (original.loss_scale, resumed.loss_scale) == (2**16, 2**17)


@pytest.mark.parametrize(("major_version", "expected"), [(6, "fp32"), (7, "fp16"), (9, "bf16")])
def test_auto_precision_on_gpu_depends_on_compute_capability(monkeypatch, major_version, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major_version, 0))
    assert select_precision(torch.device("cuda"), load_config("demo")) == expected


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
@pytest.mark.parametrize(
    ("config_name", "has_bf16", "expected"),
    [("wt2-xl", True, "bf16"), ("wt2-xl", False, "fp32"), ("tiny.yaml", True, "fp32")],
)
def test_auto_precision_on_cpu_depends_on_bf16_support_and_step_size(
    monkeypatch, config_name, has_bf16, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert select_precision(torch.device("cpu"), load_config(config_name)) == expected
