"""One update on one batch."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lmtrain.distributed.context import DistributedContext, average_sparse_gradient
from lmtrain.models.clusters import Capacities
from lmtrain.models.language_model import LanguageModel
from lmtrain.models.state import RecurrentState
from lmtrain.optim.averaging import WeightAverage
from lmtrain.optim.optimizers import Optimizer
from lmtrain.optim.precision import Precision


class StepComponents(NamedTuple):
    model: LanguageModel
    optimizer: Optimizer
    precision: Precision
    average: WeightAverage | None
    distributed: DistributedContext
    parallel_model: DistributedDataParallel | None = None


class Chunk(NamedTuple):
    """Columns of the batch that share one forward and backward pass. All is on the device."""

    input_ids: Tensor  # [columns, ext_len + length]
    targets: Tensor  # [columns, length]
    input_capacities: Capacities
    target_capacities: Capacities
    state: RecurrentState
    loss_weight: float
    """The chunk's fraction of the whole batch."""


class StepRates(NamedTuple):
    """Scalars on the device, since a CUDA graph would freeze Python numbers."""

    learning_rate: Tensor
    average_rate: Tensor


def train_step(
    components: StepComponents,
    chunks: Sequence[Chunk],
    rates: StepRates,
    sampled_ids: Tensor | None = None,
    is_compiled: bool = False,
) -> Tensor:
    """Update the weights, their average and each chunk's state. Return [loss, gradient norm].

    It does no I/O, and reads from the device only with sampled softmax or an optimizer that is not
    capturable. Otherwise it can be replayed as a CUDA graph.
    """
    model, optimizer, precision, average, distributed, parallel_model = components
    # The all-reduce averages over ranks, but the loss weights already sum to 1.
    loss_gradient = precision.scale * distributed.world_size
    weighted_losses = []
    for chunk in chunks:
        with (
            parallel_model.no_sync()
            if parallel_model and chunk is not chunks[-1]
            else nullcontext()
        ):
            with precision.autocast():
                output, next_state = (parallel_model or model)(
                    chunk.input_ids,
                    chunk.state,
                    chunk.targets.shape[1],
                    capacities=chunk.input_capacities,
                    is_compiled=is_compiled,
                )
                losses, softmax_losses = output.compute_loss_terms(
                    chunk.targets, chunk.target_capacities, sampled_ids
                )
            objective = loss = losses.mean() * chunk.loss_weight
            if model.copy_head and model.copy_head.softmax_loss_weight:
                weight = model.copy_head.softmax_loss_weight * chunk.loss_weight
                objective = loss + softmax_losses.mean() * weight
            objective.backward(loss_gradient)
        chunk.state.copy_from(next_state)  # only now, since the backward pass reads the old state
        weighted_losses.append(loss.detach())
        del output, next_state
    loss = sum(weighted_losses[1:], weighted_losses[0])
    if parallel_model:
        for parameter in dict.fromkeys(model.get_sparse_parameters().values()):
            assert parameter.grad is not None
            parameter.grad = average_sparse_gradient(parameter.grad, distributed)
        loss = distributed.all_reduce_sum(loss)
    gradient_norm = optimizer.step(rates.learning_rate)
    if average:
        average.update_weights(rates.average_rate)
    return torch.stack([loss, gradient_norm])
