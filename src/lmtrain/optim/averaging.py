"""A running average of the weights, which is what a run validates, saves and tests."""

from copy import deepcopy

import torch
from torch import Tensor

from lmtrain.models.language_model import LanguageModel


class WeightAverage:
    """Covers about the latest `fraction` of the steps so far, so a run can be extended."""

    def __init__(self, trained_model: LanguageModel, fraction: float) -> None:
        # Keeps requires_grad, as a loaded model does: it selects matmul's kernel, and so rounding.
        self.model = deepcopy(trained_model)
        self._fraction = fraction
        for mean, weight in zip(self.model.parameters(), trained_model.parameters(), strict=True):
            mean.grad = weight.detach()
        # This computes mean += lr * (weight - mean). Unlike _foreach_lerp_, it stays one fused
        # kernel when lr is a tensor.
        self._updater = torch.optim.SGD(
            self.model.parameters(), weight_decay=1.0, maximize=True, fused=True
        )

    def compute_rate(self, step: int) -> float:
        return 1 / (1 + self._fraction * (step - 1))

    def update_weights(self, rate: Tensor) -> None:
        self._updater.param_groups[0]["lr"] = rate
        self._updater.step()
