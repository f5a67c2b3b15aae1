"""The result of a forward pass: the only place where the softmax and the pointers are mixed."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lmtrain.models.adaptive import AdaptiveSoftmax
from lmtrain.models.clusters import Capacities
from lmtrain.models.pointers import Mixture, Pointer
from lmtrain.ops.dispatch import RegionRunner
from lmtrain.ops.dropout import Dropout
from lmtrain.ops.pointer_attention import PointerAttention


class ClusterDistribution(NamedTuple):
    """One cluster's part of a distribution. A tail cluster is costly, so it is computed lazily."""

    start: int
    log_mass: float
    """An upper bound on the log of the cluster's total probability."""
    compute_log_probs: Callable[[], Tensor]


class DeferredLosses(NamedTuple):
    """Flat tokens whose losses lack only the softmax, which is efficient only for many at once."""

    head: AdaptiveSoftmax
    hidden_states: Tensor
    targets: Tensor
    mixture: Mixture | None


def compute_deferred_losses(parts: Sequence[DeferredLosses]) -> Tensor:
    """Return the losses of all `parts`, concatenated."""
    heads, hidden_states, targets, mixtures = zip(*parts, strict=True)
    mixture = mixtures[0] and Mixture(*map(torch.cat, zip(*mixtures, strict=True)))
    return _mix_losses(heads[0](torch.cat(hidden_states), torch.cat(targets)), mixture)


class ModelOutput(NamedTuple):
    hidden_states: Tensor  # [batch, length, d_model]
    head: AdaptiveSoftmax
    head_dropout: Dropout
    head_tables: list[Tensor] | None
    pointer_attentions: list[tuple[Pointer, PointerAttention]]
    run_region: RegionRunner

    def compute_token_losses(
        self,
        targets: Tensor,
        capacities: Capacities | None = None,
        sampled_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of each of `targets`, [batch, length].

        Without `capacities`, the adaptive softmax reads them from `targets` on the host. With
        `sampled_ids`, the losses are those of the sampled softmax.
        """
        return self.compute_loss_terms(targets, capacities, sampled_ids)[0]

    def compute_loss_terms(
        self, targets: Tensor, capacities: Capacities | None, sampled_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `compute_token_losses`, and the losses of the softmax alone."""
        return self.run_region(ModelOutput._compute_losses, self, targets, capacities, sampled_ids)

    def defer_token_losses(self, targets: Tensor, target_mask: Tensor) -> DeferredLosses:
        mixture = self._mix_at_targets(targets)
        mixture = mixture and Mixture(*(tensor[target_mask] for tensor in mixture))
        hidden_states = self.hidden_states[target_mask]
        return DeferredLosses(self.head, hidden_states, targets[target_mask], mixture)

    def compute_log_probs(self) -> Tensor:
        """Return the distribution at each position, [batch, length, vocab_size]."""
        log_probs = self.head.compute_log_probs(self.hidden_states)
        mixture = self._mix_over_vocabulary()
        return mixture.mix_log_probs(log_probs) if mixture else log_probs

    def select_last_position(self) -> "ModelOutput":
        if self.hidden_states.shape[1] == 1:
            return self
        attentions = [
            (p, attention.select_last_query()) for p, attention in self.pointer_attentions
        ]
        return self._replace(
            hidden_states=self.hidden_states[:, -1:], pointer_attentions=attentions
        )

    def select_columns(self, columns: slice) -> "ModelOutput":
        attentions = [(p, a.select_columns(columns)) for p, a in self.pointer_attentions]
        return self._replace(
            hidden_states=self.hidden_states[columns], pointer_attentions=attentions
        )

    def split_by_cluster(self) -> list[ClusterDistribution]:
        """Return `compute_log_probs` by cluster, for an output of one column and one position."""
        head, hidden = self.head, self.hidden_states[0, 0]
        first_log_probs, gate_log_probs = head.compute_first_log_probs(hidden)
        log_masses = softmax_log_masses = [0.0, *gate_log_probs.tolist()]
        mixtures = []
        if mixture := self._mix_over_vocabulary():
            weight, probs = (tensor[0, 0] for tensor in mixture)
            mixtures = [Mixture(weight, part) for part in probs.split(head.clusters.sizes)]
            totals = Mixture(weight, torch.stack([part.sum() for _, part in mixtures]))
            log_masses = totals.mix_log_probs(hidden.new_tensor(softmax_log_masses)).tolist()

        def compute_cluster(cluster: int) -> Tensor:
            log_probs = first_log_probs
            if cluster:
                log_probs = (
                    head.compute_tail_log_probs(cluster, hidden) + softmax_log_masses[cluster]
                )
            return mixtures[cluster].mix_log_probs(log_probs) if mixtures else log_probs

        return [
            ClusterDistribution(start, log_masses[cluster], partial(compute_cluster, cluster))
            for cluster, start in enumerate(head.clusters.starts)
        ]

    def _compute_losses(
        self, targets: Tensor, capacities: Capacities | None, sampled_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inputs = self.head_dropout(self.hidden_states)
        losses = self.head(inputs, targets, capacities, sampled_ids, self.head_tables)
        return _mix_losses(losses, self._mix_at_targets(targets)), losses

    def _mix_at_targets(self, targets: Tensor) -> Mixture | None:
        pairs = self.pointer_attentions
        return _compose_mixtures([p.mix_at_targets(attention, targets) for p, attention in pairs])

    def _mix_over_vocabulary(self) -> Mixture | None:
        pairs, size = self.pointer_attentions, self.head.clusters.vocab_size
        return _compose_mixtures([p.mix_over_vocabulary(attention, size) for p, attention in pairs])


def _compose_mixtures(mixtures: list[Mixture]) -> Mixture | None:
    return reduce(Mixture.compose_with, mixtures) if mixtures else None


def _mix_losses(softmax_losses: Tensor, mixture: Mixture | None) -> Tensor:
    return softmax_losses if mixture is None else -mixture.mix_log_probs(-softmax_losses)
