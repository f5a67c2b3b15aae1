"""Iterate over a split in batches of segments, for training or evaluation.

A split is divided into contiguous columns. A batch is one segment (a range of rows) of each column.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchdata.nodes import BaseNode

from lmtrain.config.schema import Config
from lmtrain.data.corpus import Split
from lmtrain.errors import InputError

SegmentLengths = NDArray[np.int64]

_VARLEN_STD = 5
_VARLEN_MIN_LENGTH = 5
_VARLEN_HALVING_PROBABILITY = 0.05


class SegmentLayout(NamedTuple):
    """Define the segment boundaries shared by evaluation, scoring, prediction and generation."""

    first_length: int
    stride: int
    """Length of every segment after the first."""
    overlap: int
    """Number of preceding tokens prepended to a segment's inputs."""

    @classmethod
    def for_evaluation(cls, config: Config) -> Self:
        context = config.eval_context
        stride = config.eval.stride or context.bptt
        return cls(context.bptt, stride, context.ext_len + context.bptt - stride)

    def get_lengths(self, row_count: int) -> SegmentLengths:
        return _compute_fixed_lengths(row_count, self.first_length, self.stride)

    def count_missing_tokens(self, start: int, end: int) -> int:
        """Return the full segment length minus the length of the row range [`start`, `end`)."""
        return (self.stride if start else self.first_length) - (end - start)


class Batch(NamedTuple):
    inputs: Tensor  # [columns, overlap + length]
    targets: Tensor  # [columns, length]

    def select_columns(self, columns: range) -> "Batch":
        return Batch(*(tensor[columns.start : columns.stop] for tensor in self))


class BatchIterator(BaseNode[Batch]):
    """Iterate over the training split, with resumable state.

    The last `len(split) % batch_size` tokens are dropped, so that no batch needs padding.
    This is a torchdata node, not a `StatefulDataLoader`, so that lmtrain controls the state format
    stored in checkpoints, and because that class calls the deprecated `torch.set_vital`.
    """

    def __init__(self, split: Split, config: Config) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        column_count, context = config.train.batch_size, config.train_context
        row_count = len(split) // column_count
        if not row_count:
            raise InputError(
                f"train.batch_size must be at most the number of training tokens ({len(split)}), "
                f"got {column_count}. Decrease train.batch_size or use more text"
            )
        if config.train.varlen:
            self._segment_lengths = _sample_variable_lengths(row_count, context.bptt, config.seed)
        else:
            self._segment_lengths = _compute_fixed_lengths(row_count, context.bptt, context.bptt)
        self._split = split
        self._column_starts = np.arange(column_count) * row_count
        self._overlap = context.ext_len
        self._shuffle_seed = config.seed if config.train.varlen else None
        self.reset()

    def __len__(self) -> int:
        return len(self._segment_lengths)

    @property
    def is_exhausted(self) -> bool:
        return self.next_batch_index == len(self)

    def get_batch(self, index: int) -> Batch:
        """Return the current epoch's batch at `index` without changing the iterator's state."""
        if not 0 <= index < len(self):
            raise IndexError(f"index must be in [0, {len(self)}), got {index}")
        start, end = self._segment_boundaries[index : index + 2].tolist()
        return _read_batch(self._split, self._column_starts, start, end, self._overlap)

    def next(self) -> Batch:
        if self.is_exhausted:
            raise StopIteration
        batch = self.get_batch(self.next_batch_index)
        self.next_batch_index += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        # Checkpoints store these keys.
        return {"epoch": self.epoch, "served": self.next_batch_index}

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        state = initial_state or {"epoch": 1, "served": 0}
        self.epoch: int = state["epoch"]
        self.next_batch_index: int = state["served"]
        lengths = self._segment_lengths
        if self._shuffle_seed is not None:
            # Permuting instead of resampling keeps the number of steps per epoch constant.
            lengths = create_rng(self._shuffle_seed, self.epoch).permutation(lengths)
        self._segment_boundaries = np.append(0, lengths.cumsum())

    def start_next_epoch(self) -> None:
        self.reset({"epoch": self.epoch + 1, "served": 0})


class EvaluationBatch(NamedTuple):
    batch: Batch
    target_mask: Tensor  # [columns, length]; False for tokens that another batch scores, or none
    missing_length: int


class EvaluationColumns:
    """Divide a split into overlapping columns, which give the losses of one contiguous stream.

    A column starts on a segment boundary of that stream. Unless it is the first, it reads
    `priming_length` tokens without scoring them, which fills its state.
    """

    def __init__(self, split: Split, config: Config, priming_length: int) -> None:
        self._split = split
        self._layout = layout = SegmentLayout.for_evaluation(config)
        lengths = layout.get_lengths(len(split))
        priming_count = int(np.count_nonzero(lengths.cumsum() - lengths < priming_length))
        # More columns would spend most of their time on priming.
        max_column_count = min(config.eval.batch_size, len(lengths) // max(1, priming_count))
        remaining_count = max(1, len(lengths) - priming_count)
        spacing = -(-remaining_count // max(1, max_column_count))
        self._starts = np.arange(0, remaining_count, spacing) * layout.stride
        self._segment_boundaries = np.append(0, lengths[: priming_count + spacing].cumsum())
        self._first_scored_rows = np.where(self._starts, lengths[:priming_count].sum(), 0)

    @property
    def column_count(self) -> int:
        return len(self._starts)

    @property
    def batch_count(self) -> int:
        return len(self._segment_boundaries) - 1

    def get_batch(self, index: int, columns: range) -> EvaluationBatch:
        start, end = self._segment_boundaries[index : index + 2].tolist()
        starts, rows = self._starts[columns], np.arange(start, end)
        is_primed = rows >= self._first_scored_rows[columns, None]
        return EvaluationBatch(
            _read_batch(self._split, starts, start, end, self._layout.overlap),
            torch.from_numpy(is_primed & (starts[:, None] + rows < len(self._split))),
            self._layout.count_missing_tokens(start, end),
        )


def _read_batch(
    split: Split, column_starts: NDArray[np.int64], start: int, end: int, overlap: int
) -> Batch:
    """Read rows [`start`, `end`), with up to `overlap` earlier rows prepended to the inputs."""
    positions = column_starts[:, None] + np.arange(max(0, start - overlap) - 1, end)
    ids = split.ids.take(positions, mode="clip")
    window = torch.tensor(np.where(positions < 0, split.start_id, ids), dtype=torch.long)
    return Batch(window[:, :-1], window[:, start - end :])


def _compute_fixed_lengths(row_count: int, first_length: int, stride: int) -> SegmentLengths:
    return np.diff(np.arange(first_length, row_count, stride), prepend=0, append=row_count)


def _sample_variable_lengths(row_count: int, max_length: int, seed: int) -> SegmentLengths:
    """Sample clipped normal lengths with mean `max_length`, or occasionally `max_length / 2`."""
    rng = create_rng(seed, 0)
    min_length = max(1, min(_VARLEN_MIN_LENGTH, max_length // 2))
    is_halved = rng.random_sample(row_count // min_length + 1) < _VARLEN_HALVING_PROBABILITY
    means = np.where(is_halved, max_length / 2, max_length)
    lengths = rng.normal(means, _VARLEN_STD).round().clip(min_length, max_length)
    boundaries = lengths.astype(np.int64).cumsum()
    return np.diff(boundaries[boundaries < row_count], prepend=0, append=row_count)


def create_rng(*seeds: int) -> np.random.RandomState:
    # Unlike Generator, RandomState is stable across numpy releases, which resuming requires.
    return np.random.RandomState(np.random.MT19937(seeds))
