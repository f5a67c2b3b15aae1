"""The optimizer kinds, and the update that turns gradients into new weights."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from lmtrain.config.registries import OPTIMIZERS
from lmtrain.config.schema import Config, OptimizerConfig
from lmtrain.models.language_model import LanguageModel, ParameterRole
from lmtrain.optim.muon import Muon
from lmtrain.optim.precision import Precision

_MATRIX_ROLES = (ParameterRole.HIDDEN_MATRIX, ParameterRole.OTHER_MATRIX)
_DENSE_ROLES = (*_MATRIX_ROLES, ParameterRole.VECTOR)
_SPARSE_ROLES = (ParameterRole.SPARSE_TABLE,)


class GroupSpec(NamedTuple):
    """How to optimize the parameters that have one of `roles`."""

    roles: tuple[ParameterRole, ...]
    build: Callable[[list[Tensor]], optim.Optimizer]
    rate_factor: float = 1.0


class OptimizerKind(NamedTuple):
    list_groups: Callable[[LanguageModel, OptimizerConfig, torch.dtype], list[GroupSpec]]
    min_state_count: int
    """The number of state tensors for each parameter, at least."""


def _list_sgd_groups(
    model: LanguageModel, config: OptimizerConfig, _: torch.dtype
) -> list[GroupSpec]:
    def build_dense(parameters: list[Tensor]) -> optim.Optimizer:
        optimizer = optim.SGD(parameters, config.lr, config.momentum, fused=True)
        for parameter in parameters if config.momentum else ():
            # torch would leave the buffer uninitialized if the first step were skipped.
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    model.embedding.allows_sparse_gradients |= not config.momentum
    sparse_factor = 2.0 if model.head.sampler else 1.0  # as in the original Transformer-XL
    return [
        GroupSpec(_DENSE_ROLES, build_dense),
        GroupSpec(_SPARSE_ROLES, lambda tables: optim.SGD(tables, foreach=False), sparse_factor),
    ]


def _list_adam_groups(*_: object) -> list[GroupSpec]:
    return [
        GroupSpec(_DENSE_ROLES, lambda parameters: optim.Adam(parameters, fused=True)),
        GroupSpec(_SPARSE_ROLES, optim.SparseAdam),
    ]


def _list_adagrad_groups(model: LanguageModel, *_: object) -> list[GroupSpec]:
    has_cuda_kernel = model.device.type == "cuda" and torch.__version__ >= "2.13"
    is_fused = model.device.type == "cpu" or has_cuda_kernel or None
    return [
        GroupSpec(_DENSE_ROLES, lambda parameters: optim.Adagrad(parameters, fused=is_fused)),
        GroupSpec(_SPARSE_ROLES, lambda tables: optim.Adagrad(tables, foreach=False)),
    ]


def _list_adamw_groups(
    model: LanguageModel, config: OptimizerConfig, _: torch.dtype
) -> list[GroupSpec]:
    decay = config.weight_decay

    def build_sparse(tables: list[Tensor]) -> optim.Optimizer:
        optimizer = optim.SparseAdam(tables)

        @torch.no_grad()
        def apply_weight_decay(*_: object) -> None:
            torch._foreach_mul_(tables, 1 - optimizer.param_groups[0]["lr"] * decay)

        optimizer.register_step_pre_hook(apply_weight_decay)
        return optimizer

    return [
        GroupSpec(_MATRIX_ROLES, lambda p: optim.AdamW(p, weight_decay=decay, fused=True)),
        GroupSpec((ParameterRole.VECTOR,), lambda p: optim.AdamW(p, weight_decay=0, fused=True)),
        GroupSpec(_SPARSE_ROLES, build_sparse),
    ]


def _list_muon_groups(
    model: LanguageModel, config: OptimizerConfig, matmul_dtype: torch.dtype
) -> list[GroupSpec]:
    dtype = torch.bfloat16 if matmul_dtype == torch.bfloat16 else torch.float32

    def build_muon(matrices: list[Tensor]) -> optim.Optimizer:
        return Muon(matrices, config.lr, config.momentum, config.weight_decay, dtype)

    adamw_groups = _list_adamw_groups(model, config, matmul_dtype)
    return [
        GroupSpec((ParameterRole.HIDDEN_MATRIX,), build_muon),
        *(group._replace(rate_factor=config.adamw_factor) for group in adamw_groups),
    ]


SGD = OptimizerKind(_list_sgd_groups, 0)
ADAM = OptimizerKind(_list_adam_groups, 2)
ADAGRAD = OptimizerKind(_list_adagrad_groups, 1)
ADAMW = OptimizerKind(_list_adamw_groups, 2)
MUON = OptimizerKind(_list_muon_groups, 1)


class ParameterGroup(NamedTuple):
    parameters: dict[str, Tensor]
    optimizer: optim.Optimizer
    rate_factor: float

    @property
    def is_fused(self) -> bool:
        """Whether its kernel unscales and skips on the device. Those of MPS do neither."""
        is_mps = next(iter(self.parameters.values())).is_mps
        return bool(self.optimizer.defaults.get("fused")) and not is_mps


class Optimizer:
    """A torch optimizer for each group of parameters. All apply or skip a step together."""

    def __init__(self, model: LanguageModel, config: Config, precision: Precision) -> None:
        self._max_norm = config.train.clip
        self._precision = precision
        kind: OptimizerKind = OPTIMIZERS[config.optimizer.kind]
        specs = kind.list_groups(model, config.optimizer, precision.dtype)
        roles, unassigned = model.get_parameter_roles(), dict(model.named_parameters())
        self.groups: list[ParameterGroup] = []
        for spec in specs:  # a parameter goes to the first group that lists its role
            names = [
                name for name, parameter in unassigned.items() if roles[parameter] in spec.roles
            ]
            parameters: dict[str, Tensor] = {name: unassigned.pop(name) for name in names}
            if parameters:
                optimizer = spec.build(list(parameters.values()))
                self.groups.append(ParameterGroup(parameters, optimizer, spec.rate_factor))

    @property
    def is_capturable(self) -> bool:
        """Whether `step` never reads a value from the device."""
        return all(group.is_fused for group in self.groups)

    def step(self, learning_rate: Tensor) -> Tensor:
        """Unscale, clip, update, and clear the gradients.

        Return their norm before clipping. If it is not finite, nothing was updated.
        """
        gradients = [
            [_get_gradient_values(p) for p in group.parameters.values() if p.grad is not None]
            for group in self.groups
        ]
        scale = self._precision.scale
        norm = nn.utils.get_total_norm(chain(*gradients)) / scale
        has_overflow = ~norm.isfinite()
        divisor, found_inf = scale, has_overflow.float()
        if self._max_norm:
            divisor = ((norm + 1e-6) / self._max_norm).clamp(min=1.0) * scale
        is_capturing = norm.is_cuda and torch.cuda.is_current_stream_capturing()
        for group, group_gradients in zip(self.groups, gradients, strict=True):
            optimizer, rate = group.optimizer, learning_rate * group.rate_factor
            if group.is_fused:
                # torch warns unless `capturable` matches, though fused kernels ignore it.
                optimizer.param_groups[0].update(lr=rate, capturable=is_capturing)
                vars(optimizer).update(grad_scale=divisor, found_inf=found_inf)  # as in GradScaler
                optimizer.step()
            elif not has_overflow:
                optimizer.param_groups[0]["lr"] = float(rate)
                torch._foreach_div_(group_gradients, divisor)
                # Also the default, but Adagrad warns unless it is explicit.
                with torch.sparse.check_sparse_tensor_invariants(False):
                    optimizer.step()
            optimizer.zero_grad()
        self._precision.update_scale(has_overflow)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Return the state by parameter name, without options, which vary by device and release."""
        return {
            name: optimizer.state[parameter]
            for parameters, optimizer, _ in self.groups
            for name, parameter in parameters.items()
            if parameter in optimizer.state
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameters, optimizer, _ in self.groups:
            initial = optimizer.state_dict()
            by_index = {
                index: state[name] for index, name in enumerate(parameters) if name in state
            }
            optimizer.load_state_dict(initial | {"state": initial["state"] | by_index})


def _get_gradient_values(parameter: Tensor) -> Tensor:
    """Return a dense tensor that shares the gradient's memory and has its norm."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()
