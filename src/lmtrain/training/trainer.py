"""The loop that every rank runs: step, log, validate and save, then test the best checkpoint."""

import errno
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from lmtrain.distributed.processes import StopSignalHandler, get_torchrun_rank_info
from lmtrain.errors import Interrupted, LmtrainError, OutOfMemoryError, translate_oom_errors
from lmtrain.inference.cache_tuning import build_neural_cache, tune_neural_cache
from lmtrain.inference.evaluation import Evaluation, evaluate_split
from lmtrain.models.pointers import NeuralCache
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.runs.directory import RunDirectory
from lmtrain.training import divergence
from lmtrain.training.budget import FinalPhaseEstimate
from lmtrain.training.reporting import DirectoryReporter, Reporter
from lmtrain.training.state import MetricAccumulator, TrainingState
from lmtrain.utils.console import quote_argument
from lmtrain.utils.runtime import retain_freed_memory

_STEP_OOM_HINT = (
    "Resume with a higher train.batch_chunk. In a new run, a lower train.batch_size or train.bptt "
    "also helps, as does model.cutoffs with a large vocabulary"
)
# Reading a step's metrics synchronizes the device, so the host runs this many steps ahead of it.
_MAX_PENDING_STEPS = {"cpu": 1, "cuda": 20, "mps": 20}


def format_resume_hint(directory: RunDirectory) -> str:
    launcher = ", pass this to torchrun -m" if get_torchrun_rank_info() else ""
    path = quote_argument(str(directory.path))
    return f"To continue{launcher}:\n  lmtrain resume --restart-dir {path}"


@contextmanager
def translate_disk_full_errors(directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise LmtrainError(
            f"cannot write in {directory.path}: {error.strerror}. Saved checkpoints are intact. "
            f"Free disk space, or move the directory. {format_resume_hint(directory)}"
        ) from error


class Trainer:
    def __init__(self, state: TrainingState, directory: RunDirectory) -> None:
        self.state = state
        self.directory = directory
        self.distributed = state.distributed
        is_rank_zero = self.distributed.is_rank_zero
        self.reporter = DirectoryReporter(directory, state) if is_rank_zero else Reporter()
        self._signal_handler = StopSignalHandler()
        self._stop_signal = 0
        """The signal that any rank has received, as of the last synchronization."""
        self._pending_metrics: list[tuple[torch.Tensor, int]] = []  # with the step's token count
        self._final_phase: FinalPhaseEstimate | None = None

    def run(self, launch_time: float) -> Evaluation:
        """Train and test. `launch_time` is the `time.monotonic()` of the command's start."""
        state = self.state
        try:
            with self._signal_handler, translate_disk_full_errors(self.directory):
                self.reporter.report_start()
                if not state.has_ended:
                    state.executor.prepare_static_step(state.batches, self.reporter.log_line)
                    if state.limits.max_seconds:
                        self._start_budget(launch_time)
                # After compilation, which would otherwise consume the start of a timed schedule.
                self._start_time = time.perf_counter() - state.progress.seconds
                with self.reporter.show_progress(), retain_freed_memory(state.device):
                    self._run_loop()
                self.reporter.plot_curves()
                result = None if self._stop_signal else self._run_test()
        except divergence.DivergenceError as error:
            self.reporter.report_failure(error)
            raise
        if result is None:
            hint = format_resume_hint(self.directory)
            raise Interrupted(
                f"stopped and saved at step {state.progress.step}. {hint}", self._stop_signal
            )
        return result

    def _start_budget(self, launch_time: float) -> None:
        state = self.state
        self._final_phase = FinalPhaseEstimate(state)
        (seconds,) = self.distributed.all_reduce_max(time.monotonic() - launch_time)
        self._setup_seconds = state.progress.setup_seconds + seconds
        self.reporter.report_budget(self._setup_seconds, self._final_phase.seconds)

    def _run_loop(self) -> None:
        state, progress = self.state, self.state.progress
        self._last_save_seconds = progress.seconds
        while (progress.validation_pending or not state.has_ended) and not self._stop_signal:
            if not progress.validation_pending:
                self._run_step_and_log()
            should_validate = progress.validation_pending
            if should_validate and not self._stop_signal:
                self._run_validation()
            is_save_due = self._is_checkpoint_overdue and not progress.consecutive_skips
            if should_validate or self._stop_signal or is_save_due:
                self.save_checkpoints()
                self._last_save_seconds = self._sync_time_and_signal()

    @property
    def _is_checkpoint_overdue(self) -> bool:
        minutes = (self.state.progress.seconds - self._last_save_seconds) / 60
        return minutes >= self.state.config.train.checkpoint_minutes

    @property
    def _is_validation_due(self) -> bool:
        state, interval = self.state, self.state.config.train.eval_interval
        return state.progress.step % interval == 0 if interval else state.batches.is_exhausted

    def _sync_time_and_signal(self) -> float:
        """Return the run's elapsed seconds. All ranks get the same time and stop signal."""
        seconds, signal_number = self.distributed.all_reduce_max(
            time.perf_counter() - self._start_time, self._get_local_signal() or 0
        )
        self._stop_signal = int(signal_number)
        return seconds

    def _get_local_signal(self) -> int | None:
        return self._signal_handler.signal_number

    def _run_step_and_log(self) -> None:
        state, progress = self.state, self.state.progress
        step_start_time = time.perf_counter()
        learning_rate = self._run_step()
        progress.seconds = self._sync_time_and_signal()
        has_time_to_validate = True
        if self._final_phase:  # only after a step, so that the run's end is followed by validation
            progress.setup_seconds = self._setup_seconds
            progress.reserved_seconds = self._final_phase.seconds
            remaining_seconds = state.limits.compute_loop_seconds(progress) - progress.seconds
            has_time_to_validate = remaining_seconds > self._final_phase.validation_seconds
        is_validation_due = self._is_validation_due and has_time_to_validate
        progress.validation_pending = state.has_ended or is_validation_due
        should_log = state.has_ended or progress.step % state.config.train.log_interval == 0
        may_save = progress.validation_pending or self._stop_signal or self._is_checkpoint_overdue
        is_queue_full = len(self._pending_metrics) == _MAX_PENDING_STEPS[state.device.type]
        if should_log or may_save or is_queue_full:
            self._flush_pending_metrics()
        state.metric_accumulator.seconds += time.perf_counter() - step_start_time
        if not self._pending_metrics:
            self.reporter.update_progress()
        if should_log:
            divergence.check_finite(state, "training loss", state.metric_accumulator.loss_sum)
            self.reporter.report_training(learning_rate)
            state.metric_accumulator = MetricAccumulator()

    @translate_oom_errors("in a training step", _STEP_OOM_HINT)
    def _run_step(self) -> float:
        """Train on the next batch, and return the learning rate."""
        state, progress = self.state, self.state.progress
        if state.batches.is_exhausted:
            state.batches.start_next_epoch()
            state.executor.reset_recurrent_state()
        batch = next(state.batches)
        progress.step, progress.epoch = progress.step + 1, state.batches.epoch
        fraction = state.limits.compute_completed_fraction(progress)
        learning_rate = state.schedule.compute_learning_rate(
            progress.step, progress.epoch, fraction
        )
        metrics = state.executor.run_step(batch, progress.step, learning_rate)
        self._pending_metrics.append((metrics, batch.targets.numel()))
        return learning_rate

    def _flush_pending_metrics(self) -> None:
        state, progress = self.state, self.state.progress
        metrics, token_counts = zip(*self._pending_metrics, strict=True)
        self._pending_metrics.clear()
        for (loss, grad_norm), token_count in zip(
            torch.stack(metrics).tolist(), token_counts, strict=True
        ):
            state.metric_accumulator.add_step(loss, grad_norm, token_count)
            is_applied = math.isfinite(grad_norm)
            progress.consecutive_skips = 0 if is_applied else progress.consecutive_skips + 1
            divergence.check_consecutive_skips(state)

    def _evaluate_split(self, name: str, cache: NeuralCache | None = None) -> Evaluation | None:
        """Return None after a stop signal: a job scheduler may allow only seconds for the save."""
        state, split = self.state, self.state.corpus.splits[name]
        result = evaluate_split(
            state.evaluated_model,
            split,
            state.config,
            self.distributed,
            self._get_local_signal,
            cache,
        )
        self._sync_time_and_signal()
        return None if self._stop_signal else state.add_repeat_rate(result)

    def _run_validation(self) -> None:
        state, progress = self.state, self.state.progress
        start_seconds = self._sync_time_and_signal()
        try:
            result = self._evaluate_split("valid")
        except OutOfMemoryError:
            self.save_checkpoints()
            raise
        if result is None:
            return
        if self._final_phase:
            self._final_phase.validation_seconds = self._sync_time_and_signal() - start_seconds
        divergence.check_finite(state, "validation perplexity", result.perplexity)
        progress.validation_pending = False
        if result.loss < progress.best_loss:
            progress.best_step, progress.best_loss = progress.step, result.loss
        # The extra validation at a run's end must not change the rates of its extension.
        if self._is_validation_due:
            state.schedule.record_validation_loss(result.loss, progress.step)
        self.reporter.report_validation(result)

    def save_sketches(self) -> None:
        """Call this before saving any checkpoint, since each refers to them."""
        checkpoint = self.state.build_weights_checkpoint()
        self.distributed.run_on_rank_zero(lambda: checkpoint.save_sketches(self.directory))

    def save_checkpoints(self) -> None:
        self.save_last_checkpoint()
        self.save_best_checkpoint()

    def save_last_checkpoint(self) -> None:
        divergence.check_weights_before_saving(self.state)
        checkpoint, path = self.state.build_full_checkpoint(), self.directory.last_checkpoint_path
        self.distributed.run_on_rank_zero(self.directory.metrics.sync_to_disk)
        self.distributed.run_on_rank_zero(lambda: checkpoint.save(path))

    def save_best_checkpoint(self) -> None:
        """Call this after saving last.pt, from which a resumed run can recreate best.pt."""
        if self.state.progress.is_at_best_step:
            path = self.directory.best_checkpoint_path
            self.distributed.run_on_rank_zero(
                lambda: self.state.build_weights_checkpoint().save(path)
            )

    def _run_test(self) -> Evaluation | None:
        path = self.directory.best_checkpoint_path
        best = self.distributed.run_on_rank_zero(lambda: Checkpoint.load(path))
        best.move_weights_into(self.state.evaluated_model)
        best = self._tune_and_save_cache(best)
        result = None if self._stop_signal else self._evaluate_split("test")
        if result is None:
            return None
        cache = build_neural_cache(self.state.config, lambda: best.cache)
        cached_result = self._evaluate_split("test", cache) if cache else None
        if self._stop_signal:
            return None
        self.reporter.report_test(result, cached_result)
        return result

    def _tune_and_save_cache(self, best: Checkpoint) -> Checkpoint:
        state, model = self.state, self.state.evaluated_model
        split = state.corpus.splits["valid"]
        try:
            cache = tune_neural_cache(
                model, split, state.config, self.distributed, self._get_local_signal
            )
        except OutOfMemoryError:
            if state.config.eval.cache_size:
                raise
            return best  # a run without the cache does not need the memory for one
        self._sync_time_and_signal()
        best = replace(best, weights=dict(model.state_dict()), cache=cache)
        if not self._stop_signal:
            self.distributed.run_on_rank_zero(
                lambda: best.save(self.directory.best_checkpoint_path)
            )
        return best
