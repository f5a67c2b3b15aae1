"""Read and write metric records: metrics.jsonl and TensorBoard events."""

import json
import math
import time
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from lmtrain.errors import InputError
from lmtrain.utils.files import sync_descriptor, write_text_atomic

MetricRecord = dict[str, Any]

# The fields that an evaluation record of an earlier release may lack.
OLD_RECORD_DEFAULTS = {"ext_len": 0, "stride": None, "repeat_rate": None, "primed": False}
_CONTEXT_FIELDS = ("bptt", "mem_len", "ext_len", "same_length", "clamp_len", "stride")
_SCALAR_FIELDS = ("loss", "perplexity", "unknown_rate", "lr", "grad_norm", "tokens_per_second")


def compute_perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def format_perplexity(loss: float) -> str:
    perplexity = compute_perplexity(loss)
    return f"{perplexity:.2f}" if perplexity < 1e7 else f"{perplexity:.2e}"


def format_record_json(record: MetricRecord) -> str:
    """Serialize `record` as strict JSON, in which NaN and infinity become null."""
    return json.dumps(_replace_non_finite(record))


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def get_evaluation_protocol(record: MetricRecord) -> tuple[int, int]:
    """Return the number of scored tokens, and of columns that started without context."""
    record = OLD_RECORD_DEFAULTS | record
    return record["tokens"], 1 if record["primed"] else record["batch_size"]


def group_validations(records: list[MetricRecord]) -> list[list[MetricRecord]]:
    """Split the validation records wherever the evaluation settings change. Never empty."""

    def get_settings(record: MetricRecord) -> tuple[object, ...]:
        return get_evaluation_protocol(record), *map(
            (OLD_RECORD_DEFAULTS | record).get, _CONTEXT_FIELDS
        )

    validations = (record for record in records if record["split"] == "valid")
    return [list(group) for _, group in groupby(validations, get_settings)] or [[]]


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append_record(self, record: MetricRecord) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(format_record_json(record), file=file)

    def read_records(self) -> list[MetricRecord]:
        """Parse the records, skipping lines truncated by a kill or zeroed by a power failure."""
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return [
            self._parse_record(line, line_number)
            for line_number, line in enumerate(lines, start=1)
            if line.strip() and b"\0" not in line
        ]

    def _parse_record(self, line: bytes, line_number: int) -> MetricRecord:
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and {"split", "step"} <= record.keys():
                return record
        raise InputError(
            f"{self.path}, line {line_number}: expected a JSON object with the keys "
            "split and step. Delete the line"
        )

    def sync_to_disk(self) -> None:
        """Sync the file, so that a power failure cannot leave a checkpoint without its records."""
        with self.path.open("ab") as file:
            sync_descriptor(file.fileno())

    def truncate_after_step(self, step: int, is_validated: bool) -> None:
        """Delete the records that a run resumed after `step` will write again.

        The evaluation records of `step` itself are kept only if `is_validated`.
        """
        retained_lines = (
            format_record_json(record) + "\n"
            for record in self.read_records()
            if record["step"] < step
            or (record["step"] == step and (is_validated or record["split"] == "train"))
        )
        write_text_atomic(self.path, "".join(retained_lines))


class TensorBoardWriter:
    def __init__(self, directory: Path, records: list[MetricRecord]) -> None:
        """Start an event file that replaces the events of earlier ones by `records`.

        Those files may have steps that a resumed run repeats, and lack steps that it has kept.
        """
        from torch.utils.tensorboard import SummaryWriter

        # Before 0.7.0, an event file had no session start, so TensorBoard would not purge it.
        for stale_path in directory.glob("events.out.tfevents.*.lmtrain"):
            stale_path.unlink()
        self._writer = SummaryWriter(directory, purge_step=0, flush_secs=5)
        # TensorBoard's relative time is then the run's own, without the pauses between resumes.
        self._start_time = time.time() - (records[-1].get("seconds", 0) if records else 0)
        other_records = [record for record in records if record["split"] != "valid"]
        for record in sorted(
            group_validations(records)[-1] + other_records, key=itemgetter("step")
        ):
            self.append_record(record)

    def append_record(self, record: MetricRecord) -> None:
        split_label = record["split"] + (" (partial)" if record.get("partial") else "")
        wall_time = self._start_time + record.get("seconds", 0)
        for field in _SCALAR_FIELDS:
            if record.get(field) is not None:
                tag = f"{field}/{split_label}"
                self._writer.add_scalar(tag, record[field], record["step"], wall_time)

    def close(self) -> None:
        """Stop the writer's thread. A later `append_record` starts another, with a new file."""
        self._writer.close()
