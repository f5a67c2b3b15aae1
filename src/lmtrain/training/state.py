"""Everything that changes during training, and its conversion to and from a checkpoint."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np
import torch

from lmtrain.checkpoint.checksums import compute_checksum
from lmtrain.checkpoint.serialization import build_modified_error
from lmtrain.config.schema import Config, TrainConfig
from lmtrain.data.batching import BatchIterator
from lmtrain.data.corpus import Corpus
from lmtrain.data.statistics import TrainingSketches, add_training_sketch, find_repeat_rate
from lmtrain.distributed.context import DistributedContext
from lmtrain.errors import is_out_of_memory
from lmtrain.inference.evaluation import Evaluation
from lmtrain.models.language_model import LanguageModel, build_model
from lmtrain.models.weights import extend_last_cluster
from lmtrain.optim.averaging import WeightAverage
from lmtrain.optim.optimizers import Optimizer
from lmtrain.optim.precision import Precision, select_precision
from lmtrain.optim.schedules import PlateauState, build_schedule
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.runs.metrics import MetricRecord, group_validations
from lmtrain.training.executor import StepExecutor
from lmtrain.training.setup import resolve_compile_setting
from lmtrain.training.step import StepComponents
from lmtrain.utils.runtime import get_rng_state, set_rng_state

_COUNT_BLOCK_SIZE = 1 << 22
# Of a time limit. The run still trains where the setup and the evaluation would fill the limit.
MIN_LOOP_FRACTION = 0.1


@dataclass
class Progress:
    step: int = 0
    """The number of steps taken."""
    epoch: int = 1
    """The epoch of the latest step."""
    seconds: float = 0.0
    """The elapsed time of the training loop, including validation."""
    setup_seconds: float = 0.0
    """With a time limit, the time that the run's commands took before that loop."""
    reserved_seconds: float = 0.0
    """With a time limit, the estimated time from the last step to the command's end."""
    best_step: int = 0
    """0 until the first validation."""
    best_loss: float = math.inf
    validation_pending: bool = False
    consecutive_skips: int = 0
    """The number of latest steps whose gradients were not finite."""

    @property
    def is_at_best_step(self) -> bool:
        return 0 < self.step == self.best_step


@dataclass(frozen=True)
class TrainingLimits:
    max_steps: int | None
    max_seconds: float | None
    early_stop: int | None = None

    @classmethod
    def from_config(cls, config: TrainConfig, steps_per_epoch: int) -> Self:
        step_limits = (config.max_step, config.epochs and config.epochs * steps_per_epoch)
        seconds = config.max_minutes and config.max_minutes * 60
        return cls(min(filter(None, step_limits), default=None), seconds, config.early_stop)

    def is_reached(self, progress: Progress) -> bool:
        is_step_limit_reached = progress.step >= (self.max_steps or math.inf)
        return is_step_limit_reached or progress.seconds >= self.compute_loop_seconds(progress)

    def compute_loop_seconds(self, progress: Progress) -> float:
        """Return the part of the time limit that the training loop gets."""
        if not self.max_seconds:
            return math.inf
        seconds = self.max_seconds - progress.setup_seconds - progress.reserved_seconds
        return max(seconds, MIN_LOOP_FRACTION * self.max_seconds)

    def compute_time_fraction(self, progress: Progress) -> float:
        return min(1.0, progress.seconds / self.compute_loop_seconds(progress))

    def should_stop_early(self, validations_since_best: int) -> bool:
        return validations_since_best >= (self.early_stop or math.inf)

    def compute_completed_fraction(self, progress: Progress) -> float:
        """Count steps if there is a step limit, so that runs are reproducible, and else time."""
        if self.max_steps:
            return min(1.0, progress.step / self.max_steps)
        return self.compute_time_fraction(progress)


@dataclass
class MetricAccumulator:
    """Sums over the steps since the last log line."""

    step_count: int = 0
    token_count: int = 0
    seconds: float = 0.0
    skipped_step_count: int = 0
    tokens_without_loss: int = 0
    loss_sum: float = 0.0
    grad_norm_sum: float = 0.0

    def add_step(self, loss: float, grad_norm: float, token_count: int) -> None:
        """A step that overflowed has no gradient norm, and may have no loss."""
        self.step_count += 1
        self.token_count += token_count
        is_skipped = not math.isfinite(grad_norm)
        if is_skipped:
            self.skipped_step_count += 1
        else:
            self.grad_norm_sum += grad_norm
        if is_skipped and not math.isfinite(loss):
            self.tokens_without_loss += token_count
        else:
            self.loss_sum += loss * token_count

    @property
    def loss(self) -> float:
        return _compute_mean(self.loss_sum, self.token_count - self.tokens_without_loss)

    @property
    def grad_norm(self) -> float:
        return _compute_mean(self.grad_norm_sum, self.step_count - self.skipped_step_count)

    @property
    def tokens_per_second(self) -> float:
        return self.token_count / self.seconds


def _compute_mean(total: float, count: int) -> float:
    return total / count if count else math.nan


class TrainingState:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        distributed: DistributedContext,
        initial_checkpoint: Checkpoint | None = None,
    ) -> None:
        """Start at step 0, with new weights or those of `initial_checkpoint`."""
        train, split = config.train, corpus.splits["train"]
        self.corpus = corpus
        self.distributed = distributed
        self.device = distributed.initialize_device(train.device)
        self.batches = BatchIterator(split, config)
        self.limits = TrainingLimits.from_config(train, len(self.batches))
        self.config = config = resolve_compile_setting(
            config, self.device, len(corpus.vocabulary), self.limits.max_steps
        )
        self.progress = Progress()
        sketches = initial_checkpoint.sketches if initial_checkpoint else None
        if (
            sketches
            and initial_checkpoint
            and not initial_checkpoint.matches_split_fingerprint(split)
        ):
            sketches = sketches | {"repeat_rates": {}}  # new training text invalidates them
        empty = TrainingSketches(by_vocab_size={}, is_complete=not train.init_from, repeat_rates={})
        self.sketches = add_training_sketch(corpus, sketches or empty)
        self.sketch_digest = compute_checksum(self.sketches)
        torch.manual_seed(config.seed)
        self.model = build_model(config.model, len(corpus.vocabulary), train.bptt).to(self.device)
        if initial_checkpoint:
            if len(initial_checkpoint.vocabulary) < len(corpus.vocabulary):
                extend_last_cluster(initial_checkpoint.weights, config.model, _count_words(corpus))
            # Before the optimizer allocates, to keep peak memory below that of a new run.
            initial_checkpoint.move_weights_into(self.model)
        elif config.model.unigram_init:
            self.model.head.initialize_biases(_count_words(corpus))
        self.average = WeightAverage(self.model, train.average) if train.average else None
        if not distributed.is_rank_zero:
            self._seed_rank_generator()
        precisions = set(distributed.all_gather_objects(select_precision(self.device, config)))
        precision_name = precisions.pop() if len(precisions) == 1 else "fp32"
        self.precision = Precision(precision_name, train.loss_scale, self.device)
        self.optimizer = Optimizer(self.model, config, self.precision)
        components = StepComponents(
            self.model, self.optimizer, self.precision, self.average, distributed
        )
        self.executor = StepExecutor(components, config, len(split) // train.batch_size)
        self.schedule = build_schedule(config)
        self.metric_accumulator = MetricAccumulator()

    @property
    def evaluated_model(self) -> LanguageModel:
        """The model that is validated, tested and saved for use."""
        return self.average.model if self.average else self.model

    @property
    def has_stopped_early(self) -> bool:
        return self.limits.should_stop_early(self.schedule.plateau.validations_since_best)

    @property
    def has_ended(self) -> bool:
        return self.limits.is_reached(self.progress) or self.has_stopped_early

    def add_repeat_rate(self, result: Evaluation) -> Evaluation:
        split = self.corpus.splits[result.split]
        return replace(result, repeat_rate=find_repeat_rate(self.corpus, split, self.sketches))

    def build_weights_checkpoint(self) -> Checkpoint:
        corpus, weights = self.corpus, dict(self.evaluated_model.state_dict())
        return Checkpoint(
            self.config,
            corpus.vocabulary,
            corpus.fingerprints,
            self.progress.step,
            weights,
            corpus.splits["valid"].unknown_rate,
            self.sketch_digest,
            self.sketches,
        )

    def build_full_checkpoint(self) -> Checkpoint:
        """Every rank must call this, but only the result on rank 0 is complete."""
        checkpoint, optimizer = self.build_weights_checkpoint(), self.optimizer.state_dict()
        has_memory = self.config.train_context.mem_len or self.config.model.copy_len
        recurrent_state = self.executor.gather_recurrent_state() if has_memory else None
        training = {
            "progress": asdict(self.progress),
            # Every name has an entry, so that a deleted one is detected.
            "optimizer": {name: optimizer.get(name) or None for name in checkpoint.weights},
            "unaveraged": dict(self.model.state_dict()) if self.average else None,
            "loss_scale": self.precision.state_dict(),
            "plateau": asdict(self.schedule.plateau),
            "batches": self.batches.state_dict(),
            "recurrent_state_digest": recurrent_state and compute_checksum(recurrent_state),
            "metric_accumulator": asdict(self.metric_accumulator),
            "random": self.distributed.gather_on_rank_zero(get_rng_state(self.device)),
        }
        return replace(checkpoint, training=training, recurrent_state=recurrent_state)

    def restore_from_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore the `training` part of `checkpoint`, and its recurrent state."""
        training = checkpoint.training
        assert training
        if training["batches"]["served"] > len(self.batches):
            problem = f"training.batches.served exceeds the {len(self.batches)} batches of an epoch"
            raise build_modified_error(checkpoint.path, problem)
        self.progress = Progress(**training["progress"])
        if training["unaveraged"]:
            self.model.load_state_dict(training.pop("unaveraged"))
        self.optimizer.load_state_dict({k: v for k, v in training["optimizer"].items() if v})
        self.precision.load_state_dict(training["loss_scale"])
        self.schedule.plateau = PlateauState(**training["plateau"])
        self.batches.reset(training["batches"])
        try:
            if checkpoint.recurrent_state:
                self.executor.load_recurrent_state(checkpoint.recurrent_state)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            problem = f"training.recurrent_state does not match config ({error})"
            raise build_modified_error(checkpoint.path, problem) from None
        self.metric_accumulator = MetricAccumulator(**training["metric_accumulator"])
        self._seed_rank_generator()  # for a rank or a device type that the saved run lacked
        if self.distributed.rank < len(training["random"]):
            set_rng_state(training["random"][self.distributed.rank], self.device)

    def restore_from_records(self, step: int, records: list[MetricRecord]) -> None:
        """Advance to `step` using the metric `records`, where a checkpoint holds only weights."""
        epoch_index = max(step - 1, 0) // len(self.batches)
        batch_index = step - epoch_index * len(self.batches)
        self.batches.reset({"epoch": epoch_index + 1, "served": batch_index})
        self.progress = Progress(step, self.batches.epoch)
        records = [record for record in records if record["step"] <= step]
        self.progress.seconds = max((record["seconds"] for record in records), default=0.0)
        for validations in group_validations(records):
            self.schedule.plateau.best_loss = math.inf  # the groups are not comparable
            for record in validations:
                self.schedule.record_validation_loss(record["loss"], record["step"])
        self._seed_rank_generator()

    def _seed_rank_generator(self) -> None:
        entropy = [self.config.seed, self.distributed.rank, self.progress.step]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def _count_words(corpus: Corpus) -> torch.Tensor:
    """Return each word's count in the training split, plus one."""
    ids, counts = corpus.splits["train"].ids, np.ones(len(corpus.vocabulary))
    for start in range(0, len(ids), _COUNT_BLOCK_SIZE):
        counts += np.bincount(ids[start : start + _COUNT_BLOCK_SIZE], minlength=len(counts))
    return torch.from_numpy(counts)
