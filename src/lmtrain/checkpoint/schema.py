"""Declare the entries of the current format, with the types and ranges that make them usable."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from torch import Tensor

Count = Annotated[int, Field(ge=0, lt=2**63)]
Epoch = Annotated[int, Field(ge=1, lt=2**63)]
Seconds = Annotated[float, Field(ge=0)]
BestLoss = Annotated[float, Field(ge=0, allow_inf_nan=True)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_OPTIMIZER_STATE_KEYS = ({"step", "exp_avg", "exp_avg_sq"}, {"step", "sum"}, {"momentum_buffer"})


class _Entry(BaseModel):
    model_config = ConfigDict(
        strict=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True
    )


class _Fingerprints(_Entry):
    train: Digest
    valid: Digest
    test: Digest


class _Cache(_Entry):
    sharpness: Annotated[float, Field(gt=0, le=1000)]
    weight: Annotated[float, Field(ge=0, lt=1)]


class _Progress(_Entry):
    step: Count
    epoch: Epoch
    seconds: Seconds
    setup_seconds: Seconds
    reserved_seconds: Seconds
    best_step: Count
    best_loss: BestLoss
    validation_pending: bool
    consecutive_skips: Count


class _LossScale(_Entry):
    scale: Annotated[float, Field(ge=0)]
    steps_at_scale: Count


class _Plateau(_Entry):
    best_loss: BestLoss
    validations_since_best: Count
    stall_count: Count
    decay_count: Count


class _Batches(_Entry):
    epoch: Epoch
    served: Count


class _MetricAccumulator(_Entry):
    step_count: Count
    token_count: Count
    seconds: Seconds
    skipped_step_count: Count
    tokens_without_loss: Count
    loss_sum: float
    grad_norm_sum: float


class _Training(_Entry):
    progress: _Progress
    optimizer: dict[str, dict[str, Tensor | Count] | None]
    unaveraged: dict[str, Tensor] | None
    loss_scale: _LossScale | None
    plateau: _Plateau
    batches: _Batches
    recurrent_state_digest: Digest | None
    metric_accumulator: _MetricAccumulator
    random: Annotated[list[dict[str, Tensor]], Field(min_length=1)]

    @field_validator("random")
    @classmethod
    def _validate_rng_states(cls, states: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        try:
            for state in states:
                torch.Generator().set_state(state["cpu"])
        except (KeyError, RuntimeError, TypeError):
            raise ValueError("must hold each rank's cpu generator state") from None
        return states


class _Checkpoint(_Entry):
    config: dict[str, Any]
    vocabulary: list[str]
    fingerprints: _Fingerprints
    step: Count
    weights: dict[str, Tensor]
    sketch_digest: Digest | None
    valid_unknown_rate: Annotated[float, Field(ge=0, le=1)] | None
    cache: _Cache | None
    training: _Training | None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len(set(self.vocabulary)) < len(self.vocabulary):
            raise ValueError("vocabulary has a duplicate word")
        if self.training is None:
            return self
        if self.training.progress.step != self.step:
            raise ValueError(f"training.progress.step differs from step, {self.step}")
        for name in sorted({*self.weights, *self.training.optimizer}):
            if name not in self.weights or name not in self.training.optimizer:
                raise ValueError(f"only one of weights and training.optimizer has {name}")
            state = self.training.optimizer[name]
            if state is not None and not _is_optimizer_state(state, self.weights[name]):
                raise ValueError(
                    f"training.optimizer.{name} is not an optimizer state of its shape"
                )
        return self


def _is_optimizer_state(state: dict[str, Tensor | int], weight: Tensor) -> bool:
    return set(state) in _OPTIMIZER_STATE_KEYS and all(
        getattr(value, "shape", ()) == (() if key == "step" else weight.shape)
        for key, value in state.items()
    )


def validate_entries(contents: dict[str, Any]) -> None:
    """Raise a `ValueError` that names the first missing or invalid key of `contents`."""
    try:
        _Checkpoint.model_validate(contents)
    except ValidationError as error:
        details = error.errors()[0]
        key, problem = ".".join(map(str, details["loc"])), details["msg"]
        problem = "is missing" if details["type"] == "missing" else f"is invalid: {problem}"
        message = f"{key} {problem}" if key else details["msg"]
        raise ValueError(message.replace("Value error, ", "")) from None


def validate_tensors(contents: dict[str, Any]) -> None:
    """Raise a `ValueError` that names a tensor that is not finite, or not stored in full."""
    for key, tensor in _iter_tensors(contents):
        is_dense = tensor.layout == torch.strided and tensor.is_cpu
        # With a stride of 0, a small file could hold a tensor of any size.
        if not is_dense or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise ValueError(f"{key} is not a dense tensor")
        # Loading a recurrent state replaces the values of an overflow.
        is_recurrent_state = key.startswith(("training.memory", "training.recurrent_state"))
        if not is_recurrent_state and not tensor.isfinite().all():
            raise ValueError(f"{key} has a value that is not finite")


def _iter_tensors(value: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix.removesuffix("."), value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str | int):  # for speed, in the vocabulary
                yield from _iter_tensors(item, f"{prefix}{key}.")
