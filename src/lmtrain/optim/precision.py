"""Mixed precision: the dtype of the matrix products, and the loss scale that fp16 needs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lmtrain.config.schema import Config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# In tokens per step times d_model. Below it, the casts cost more than bf16 products save.
_MIN_STEP_SIZE_FOR_CPU_BF16 = 1 << 15
_INITIAL_DYNAMIC_SCALE = 2.0**16
_SCALE_GROWTH_INTERVAL = 2000


def select_precision(device: torch.device, config: Config) -> str:
    """Return `train.precision` or, for `auto`, the fastest precision on `device`."""
    if config.train.precision != "auto":
        return config.train.precision
    if device.type == "cuda":
        # Tensor cores need compute capability 7, and support bf16 from 8.
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    step_size = config.train.batch_size * config.train.bptt * config.model.d_model
    if device.type == "cpu" and step_size >= _MIN_STEP_SIZE_FOR_CPU_BF16 and _has_cpu_bf16():
        return "bf16"
    return "fp32"


def _has_cpu_bf16() -> bool:
    """Without the instructions, and oneDNN to use them, bf16 is about 100 times slower."""
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16")
    return bool(has_instructions and torch.backends.mkldnn.is_available())


class Precision:
    """Replaces `GradScaler`, which has no static scale, and skips each optimizer separately."""

    def __init__(self, name: str, loss_scale: str | float, device: torch.device) -> None:
        self.name, self.dtype = name, DTYPES[name]
        self._is_dynamic = name == "fp16" and loss_scale == "dynamic"
        initial_scale = _INITIAL_DYNAMIC_SCALE if loss_scale == "dynamic" else float(loss_scale)
        self.scale = torch.tensor(initial_scale if name == "fp16" else 1.0, device=device)
        self.steps_at_scale = torch.tensor(0, device=device)

    @property
    def loss_scale(self) -> float | None:
        return float(self.scale) if self.name == "fp16" else None

    def autocast(self) -> AbstractContextManager[object]:
        if self.name == "fp32":
            return nullcontext()
        return torch.autocast(self.scale.device.type, self.dtype)

    def update_scale(self, has_overflow: Tensor) -> None:
        """Halve a dynamic scale after an overflow, and double it after enough steps without one."""
        if self._is_dynamic:
            self.steps_at_scale.add_(1).masked_fill_(has_overflow, 0)
            doubled = self.scale * 2
            should_grow = (self.steps_at_scale == _SCALE_GROWTH_INTERVAL) & doubled.isfinite()
            unless_overflow = torch.where(should_grow, doubled, self.scale)
            self.scale.copy_(torch.where(has_overflow, self.scale / 2, unless_overflow))
            self.steps_at_scale.remainder_(_SCALE_GROWTH_INTERVAL)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._is_dynamic:
            return None
        return {"scale": float(self.scale), "steps_at_scale": int(self.steps_at_scale)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state and self._is_dynamic:
            self.scale.fill_(state["scale"])
            self.steps_at_scale.fill_(state["steps_at_scale"])
