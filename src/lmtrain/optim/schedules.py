"""Learning-rate schedules: functions of the step, the epoch and the run's completed fraction."""

import math
from dataclasses import dataclass

from lmtrain.config.registries import SCHEDULES
from lmtrain.config.schema import Config


@dataclass
class PlateauState:
    """The validation history that `dev_perf` and early stopping depend on."""

    best_loss: float = math.inf
    validations_since_best: int = 0
    stall_count: int = 0
    """Validations without improvement since the best one or the last decay."""
    decay_count: int = 0


class LearningRateSchedule:
    """A linear warm-up, then a constant rate."""

    def __init__(self, config: Config) -> None:
        self.base_rate = config.optimizer.lr
        self.config = config.scheduler
        self.plateau = PlateauState()

    def compute_learning_rate(self, step: int, epoch: int, completed_fraction: float) -> float:
        """Return the rate of `step`. Steps and epochs count from 1."""
        if step < self.config.warmup_step:
            return self._get_warmup_peak() * step / self.config.warmup_step
        return self._compute_after_warmup(step, epoch, completed_fraction)

    def record_validation_loss(self, loss: float, step: int) -> None:
        plateau = self.plateau
        if loss < plateau.best_loss:
            plateau.best_loss, plateau.validations_since_best, plateau.stall_count = loss, 0, 0
        elif step >= self.config.warmup_step:
            plateau.validations_since_best += 1
            self._record_stall()

    def _get_warmup_peak(self) -> float:
        return self.base_rate

    def _compute_after_warmup(self, step: int, epoch: int, completed_fraction: float) -> float:
        return self.base_rate

    def _record_stall(self) -> None:
        pass


class CosineSchedule(LearningRateSchedule):
    def _compute_after_warmup(self, step: int, epoch: int, completed_fraction: float) -> float:
        factor = (1 + math.cos(math.pi * completed_fraction)) / 2
        return self.config.eta_min + (self.base_rate - self.config.eta_min) * factor


class LinearSchedule(LearningRateSchedule):
    def _compute_after_warmup(self, step: int, epoch: int, completed_fraction: float) -> float:
        return self.base_rate * min(1.0, (1 - completed_fraction) / self.config.decay_share)


class InverseSqrtSchedule(LearningRateSchedule):
    def _get_warmup_peak(self) -> float:
        return self.base_rate / math.sqrt(self.config.warmup_step)

    def _compute_after_warmup(self, step: int, epoch: int, completed_fraction: float) -> float:
        return self.base_rate / math.sqrt(step)


class StepSchedule(LearningRateSchedule):
    def _compute_after_warmup(self, step: int, epoch: int, completed_fraction: float) -> float:
        return self.base_rate * self.config.gamma ** (epoch - 1)


class PlateauSchedule(LearningRateSchedule):
    def _compute_after_warmup(self, step: int, epoch: int, completed_fraction: float) -> float:
        factor = self.config.decay_rate**self.plateau.decay_count
        return max(self.config.lr_min, self.base_rate * factor)

    def _record_stall(self) -> None:
        self.plateau.stall_count += 1
        if self.plateau.stall_count > self.config.patience:
            self.plateau.decay_count += 1
            self.plateau.stall_count = 0


def build_schedule(config: Config) -> LearningRateSchedule:
    schedule: LearningRateSchedule = SCHEDULES[config.scheduler.kind](config)
    return schedule
