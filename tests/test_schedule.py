"""Learning-rate schedules, and the training limits that define a run's completed fraction."""

import math

import pytest

from lmtrain.config.resolution import restore_config
from lmtrain.config.schema import TrainConfig
from lmtrain.optim.schedules import build_schedule
from lmtrain.training.state import Progress, TrainingLimits

STEP_LIMIT = TrainingLimits(max_steps=100, max_seconds=None)
TIME_LIMIT = TrainingLimits(max_steps=None, max_seconds=60)


def create_schedule(**settings):
    """Return a schedule with the `scheduler` keys in `settings` and a base learning rate of 2."""
    dotted_settings = {f"scheduler.{name}": value for name, value in settings.items()}
    return build_schedule(restore_config(dotted_settings | {"optimizer.lr": 2}))


def compute_learning_rate(schedule, progress, limits=STEP_LIMIT):
    completed_fraction = limits.compute_completed_fraction(progress)
    return schedule.compute_learning_rate(progress.step, progress.epoch, completed_fraction)


@pytest.mark.parametrize(
    ("settings", "step", "expected"),
    [
        ({"kind": "cosine", "warmup_step": 10}, 1, 0.2),
        ({"kind": "cosine", "warmup_step": 10}, 25, 1 + math.cos(math.pi / 4)),
        ({"kind": "cosine", "eta_min": 0.5}, 50, 1.25),
        ({"kind": "cosine", "eta_min": 0.5}, 100, 0.5),
        ({"kind": "inv_sqrt", "warmup_step": 16}, 4, 2 * 4 / 64),
        ({"kind": "inv_sqrt", "warmup_step": 16}, 16, 0.5),
        ({"kind": "linear", "warmup_step": 10}, 5, 1),
        ({"kind": "linear", "warmup_step": 10}, 20, 2),
        ({"kind": "linear", "decay_share": 0.5}, 90, 0.4),
        ({"kind": "linear"}, 100, 0),
        ({"kind": "inv_sqrt"}, 25, 0.4),
        ({"kind": "constant", "warmup_step": 4}, 3, 1.5),
        ({"kind": "constant", "warmup_step": 4}, 99, 2),
        ({"kind": "dev_perf", "warmup_step": 4}, 1, 0.5),
    ],
)
def test_learning_rate_matches_formula(settings, step, expected):
    actual = compute_learning_rate(create_schedule(**settings), Progress(step=step))
    assert actual == pytest.approx(expected)


def test_step_schedule_decays_once_per_epoch():
    schedule = create_schedule(kind="step")
    actual = [compute_learning_rate(schedule, Progress(step=7, epoch=epoch)) for epoch in (1, 2, 3)]
    assert actual == pytest.approx([2, 1.9, 1.805])


def test_dev_perf_decays_when_stalls_exceed_patience_and_stops_at_lr_min():
    schedule, learning_rates = create_schedule(kind="dev_perf", patience=1, lr_min=0.3), []
    for step, loss in enumerate([5, 6, 4, 4, 4.5, 7, 7, 7, 7], start=1):
        schedule.record_validation_loss(loss, step)
        learning_rates.append(compute_learning_rate(schedule, Progress(step=step + 1)))
    assert learning_rates == [2, 2, 2, 2, 1, 1, 0.5, 0.5, 0.3]


def test_cosine_schedule_uses_elapsed_time_only_without_step_limit():
    schedule, progress = create_schedule(kind="cosine"), Progress(step=100, seconds=30)
    assert compute_learning_rate(schedule, progress, TIME_LIMIT) == pytest.approx(1)
    assert compute_learning_rate(schedule, progress, TrainingLimits(100, 60)) == pytest.approx(0)


def test_linear_schedule_reaches_zero_at_time_limit():
    schedule = create_schedule(kind="linear", decay_share=0.5)
    learning_rates = [
        compute_learning_rate(schedule, Progress(step=9, seconds=seconds), TIME_LIMIT)
        for seconds in (10, 45, 60, 61)
    ]
    assert learning_rates == pytest.approx([2, 1, 0, 0])


def test_training_ends_when_any_limit_is_reached():
    config = TrainConfig(max_step=50, epochs=2, max_minutes=1)
    limits = TrainingLimits.from_config(config, steps_per_epoch=10)
    assert not limits.is_reached(Progress(step=19, seconds=59))
    assert limits.is_reached(Progress(step=20))
    assert limits.is_reached(Progress(step=1, seconds=60))
