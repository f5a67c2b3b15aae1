"""Report training events to the console, train.log, metrics.jsonl, TensorBoard and curves.png."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

from tqdm import tqdm

from lmtrain import __version__
from lmtrain.data.statistics import describe_preprocessing, describe_repeat_rates
from lmtrain.inference.evaluation import Evaluation
from lmtrain.models.language_model import count_parameters
from lmtrain.runs.directory import RunDirectory
from lmtrain.runs.metrics import (
    MetricRecord,
    TensorBoardWriter,
    compute_perplexity,
    format_perplexity,
    group_validations,
)
from lmtrain.runs.reports import plot_training_curves
from lmtrain.training.state import MIN_LOOP_FRACTION, TrainingState
from lmtrain.utils.console import create_progress_bar, is_terminal_output, log_message

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
_BAR_REFRESH_SECONDS = 0.5
_MIN_PLOT_INTERVAL_SECONDS = 10
# Limits plotting to 2% of the run's time.
_PLOT_INTERVAL_FACTOR = 50
_FIRST_PLOT_DELAY_SECONDS = 30  # the first plot also imports matplotlib


class Reporter:
    """A no-op reporter, for every rank except 0."""

    def log_line(self, line: str) -> None: ...
    def report_start(self) -> None: ...
    def report_budget(self, setup_seconds: float, reserved_seconds: float) -> None: ...
    def update_progress(self) -> None: ...
    def report_training(self, learning_rate: float) -> None: ...
    def report_validation(self, result: Evaluation) -> None: ...
    def report_revalidation(self, result: Evaluation, step: int) -> None: ...
    def report_test(self, result: Evaluation, cached_result: Evaluation | None) -> None: ...
    def report_failure(self, error: Exception) -> None: ...
    def plot_curves(self) -> None: ...

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        yield


class DirectoryReporter(Reporter):
    """The reporter of rank 0, which writes to the console and to `directory`."""

    def __init__(self, directory: RunDirectory, state: TrainingState) -> None:
        self._directory = directory
        self._state = state
        self._progress = state.progress
        self._limits = state.limits
        self._unknown_rate = state.corpus.splits["train"].unknown_rate
        self._tensorboard_writer: TensorBoardWriter | None = None
        self._next_refresh_time = 0.0
        self._next_plot_time = time.monotonic() + _FIRST_PLOT_DELAY_SECONDS

    def log_line(self, line: str) -> None:
        self._directory.append_log(line)
        log_message(line)

    def report_start(self) -> None:
        state, directory = self._state, self._directory
        config, corpus, distributed = state.config, state.corpus, state.distributed
        self.log_line(
            f"{config.model.kind}: {count_parameters(state.model):,} parameters, "
            f"{count_parameters(state.model.body):,} of them in the layers"
        )
        self.log_line(
            f"{config.data.source}: {len(corpus.splits['train']):,} training tokens, "
            f"vocabulary {len(corpus.vocabulary):,}, {len(state.batches):,} batches per epoch"
        )
        for line in (*describe_preprocessing(corpus), describe_repeat_rates(corpus)):
            self.log_line(line)
        if config.train.init_from:
            self.log_line(
                f"Fine-tuning {config.train.init_from}, with its architecture and tokenizer. "
                f"{self._unknown_rate:.2%} of the training tokens are unknown."
            )
        if config.model.sample_softmax:
            self.log_line(
                "Training losses are sampled-softmax estimates. Validation and test are exact."
            )
        workers = "" if distributed.is_single_process else f", {distributed.world_size} workers"
        self.log_line(
            f"lmtrain {__version__} is training on {state.device.type} "
            f"({state.precision.name}{workers}) in {directory.path}"
        )

    def report_budget(self, setup_seconds: float, reserved_seconds: float) -> None:
        minutes = self._state.config.train.max_minutes
        assert minutes
        self.log_line(
            f"Of train.max_minutes={minutes:g}, the setup took {setup_seconds:.0f} s, and about "
            f"{reserved_seconds:.0f} s are reserved for the last validation and the test."
        )
        if setup_seconds + reserved_seconds > (1 - MIN_LOOP_FRACTION) * 60 * minutes:
            self.log_line(
                f"Warning: training gets only {MIN_LOOP_FRACTION:.0%} of that limit, and the run "
                "will exceed it. Increase train.max_minutes, or set eval.max_steps."
            )

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        fraction = self._compute_completed_fraction()
        if self._state.config.train.tensorboard:
            records = self._directory.metrics.read_records()
            self._tensorboard_writer = TensorBoardWriter(self._directory.tensorboard_path, records)
        with (
            self._close_tensorboard_on_exit(),
            create_progress_bar(
                total=1.0, initial=fraction, bar_format=_BAR_FORMAT, smoothing=0
            ) as self._progress_bar,
        ):
            yield

    def update_progress(self) -> None:
        metrics = self._state.metric_accumulator
        if self._progress_bar.disable or time.monotonic() < self._next_refresh_time:
            return
        self._next_refresh_time = time.monotonic() + _BAR_REFRESH_SECONDS
        self._progress_bar.n = self._compute_completed_fraction()
        self._progress_bar.set_description_str(self._format_position(), refresh=False)
        self._progress_bar.set_postfix_str(
            f"ppl {format_perplexity(metrics.loss)} ({self._unknown_rate:.0%} unk), "
            f"{metrics.tokens_per_second:,.0f} tokens/s"
        )

    def report_training(self, learning_rate: float) -> None:
        metrics, batches = self._state.metric_accumulator, self._state.batches
        record = {
            "split": "train",
            "loss": metrics.loss,
            "perplexity": compute_perplexity(metrics.loss),
            "lr": learning_rate,
            "grad_norm": metrics.grad_norm,
            "tokens": metrics.token_count,
            "unknown_rate": self._unknown_rate,
            "tokens_per_second": metrics.tokens_per_second,
        }
        line = (
            f"{self._format_position()} | batch {batches.next_batch_index}/{len(batches)} | "
            f"lr {learning_rate:.3g} | "
            f"{1000 * metrics.seconds / metrics.step_count:.1f} ms/batch | "
            f"{metrics.tokens_per_second:,.0f} tokens/s | "
            f"loss {metrics.loss:.3f} | ppl {format_perplexity(metrics.loss)} | "
            f"{self._unknown_rate:.2%} unknown"
        )
        loss_scale = self._state.precision.loss_scale
        if loss_scale is not None:
            record["loss_scale"] = loss_scale
            line += f" | loss scale {loss_scale:g}"
        if loss_scale is not None or metrics.skipped_step_count:
            record["skipped_steps"] = metrics.skipped_step_count
            line += f" | skipped {metrics.skipped_step_count}"
        self._write_record(record)
        self._directory.append_log(line)
        if not is_terminal_output():
            log_message(line)

    def report_validation(self, result: Evaluation) -> None:
        self._write_record(result.to_record())
        suffix = " | best" if self._progress.is_at_best_step else ""
        self.log_line(f"{self._format_position()} | {result.format_summary()}{suffix}")

    def report_revalidation(self, result: Evaluation, step: int) -> None:
        """Record the validation of the best checkpoint, from `step`, with new settings."""
        records = self._directory.metrics.read_records()
        earlier = [r for r in records if r["split"] == "valid" and r["step"] == step]
        position = {"step": step, "epoch": self._progress.epoch, "seconds": self._progress.seconds}
        record = (earlier[-1] if earlier else position) | result.to_record()
        if len(group_validations([*records, record])) > len(group_validations(records)):
            self._directory.metrics.append_record(record)
        self.log_line(f"best.pt, from step {step}, now has {result.format_summary()}")

    def report_test(self, result: Evaluation, cached_result: Evaluation | None) -> None:
        progress = self._progress
        stopped_early = self._state.has_stopped_early and not self._limits.is_reached(progress)
        fields: MetricRecord = {"best_step": progress.best_step, "stopped_early": stopped_early}
        if self._limits.max_seconds:
            fields["overhead_seconds"] = progress.setup_seconds + progress.reserved_seconds
        if cached_result:
            fields["with_cache"] = cached_result.to_record()
        with self._close_tensorboard_on_exit():
            self._write_record(result.to_record() | fields)
        if stopped_early:
            count = self._state.schedule.plateau.validations_since_best
            self.log_line(f"Stopped early. Consecutive validations without improvement: {count}.")
        self.log_line(
            f"{self._format_training_summary()}. "
            f"Tested {self._directory.best_checkpoint_path}, from step {progress.best_step:,}."
        )
        if cached_result:
            self.log_line(str(cached_result))
        self._directory.append_log(str(result))

    def report_failure(self, error: Exception) -> None:
        self._directory.append_log(str(error))

    def plot_curves(self) -> None:
        start_time = time.monotonic()
        plot_training_curves(self._directory.metrics.read_records(), self._directory.curves_path)
        end_time = time.monotonic()
        interval = max(_MIN_PLOT_INTERVAL_SECONDS, _PLOT_INTERVAL_FACTOR * (end_time - start_time))
        self._next_plot_time = end_time + interval

    def _close_tensorboard_on_exit(self) -> AbstractContextManager[object]:
        return closing(self._tensorboard_writer) if self._tensorboard_writer else nullcontext()

    def _format_position(self) -> str:
        return f"epoch {self._progress.epoch} | step {self._progress.step}"

    def _format_training_summary(self) -> str:
        all_records = self._directory.metrics.read_records()
        records = [record for record in all_records if record["split"] == "train"]
        duration = tqdm.format_interval(self._progress.seconds)
        summary = f"Trained {self._progress.step:,} steps in {duration}"
        if records:
            token_count = sum(record["tokens"] for record in records)
            seconds = sum(record["tokens"] / record["tokens_per_second"] for record in records)
            summary += f", at {token_count / seconds:,.0f} tokens/s"
        skipped_step_count = sum(record.get("skipped_steps", 0) for record in records)
        if skipped_step_count:
            summary += f", and skipped {skipped_step_count:,} of them that overflowed"
        return summary

    def _write_record(self, fields: MetricRecord) -> None:
        progress = self._progress
        position = {"split": fields["split"], "step": progress.step, "epoch": progress.epoch}
        record = position | fields | {"seconds": round(progress.seconds, 3)}
        self._directory.metrics.append_record(record)
        if self._tensorboard_writer:
            self._tensorboard_writer.append_record(record)
        if time.monotonic() > self._next_plot_time:
            self.plot_curves()

    def _compute_completed_fraction(self) -> float:
        """Return the progress toward the step limit or the time limit, whichever is nearer."""
        limits, progress = self._limits, self._progress
        return max(
            limits.compute_time_fraction(progress), limits.compute_completed_fraction(progress)
        )
