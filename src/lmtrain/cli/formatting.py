"""Render results for standard output: JSON, TSV, tables and bar charts."""

import csv
import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from lmtrain.utils.console import escape_control_characters

if TYPE_CHECKING:
    from lmtrain import Prediction, Score
    from lmtrain.runs.metrics import MetricRecord
    from lmtrain.runs.reports import RunSummary

LINE_COLUMNS = ("line", "log_prob", "tokens", "unknown", "text")
WORD_COLUMNS = ("line", "position", "word", "surprisal", "known", "start", "end")
_METRIC_COLUMNS = ("vocabulary", "steps", "time", "valid", "unknown", "test", "unknown")
_MISSING_VALUE = "-"
_MAX_BAR_WIDTH = 30
# Also matches after leading apostrophes, so that the escaping is reversible.
_FORMULA_PREFIX = re.compile(r"'*[-=+@\t\r]")
_PARTIAL_BLOCKS = " ▏▎▍▌▋▊▉"  # indexed by width in eighths of a column


def write_output(text: str) -> None:
    """Write `text` to standard output and flush. Escape control characters on a terminal only."""
    if sys.stdout.isatty():
        text = escape_control_characters(text, allowed_characters="\n\t")
    sys.stdout.write(text)
    sys.stdout.flush()


def format_json_line(result: object, extra_fields: dict[str, int]) -> str:
    """Serialize `result`, adding `extra_fields` to each dataclass and omitting `words` if None."""

    def serialize_dataclass(instance: Any) -> dict[str, Any]:
        values = {field.name: getattr(instance, field.name) for field in fields(instance)}
        if values.get("words") is None:
            values.pop("words", None)
        return values | extra_fields

    return json.dumps(result, default=serialize_dataclass, allow_nan=False) + "\n"


def format_tsv(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t", lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def build_score_rows(score: "Score") -> list[Sequence[object]]:
    """Return one `WORD_COLUMNS` row per word, or one `LINE_COLUMNS` row if `words` is None."""
    if score.words is None:
        text = _escape_formula(score.text)
        return [(score.line, f"{score.log_prob:.6f}", score.tokens, score.unknown, text)]
    rows: list[Sequence[object]] = []
    for position, word in enumerate(score.words, start=1):
        surprisal = "" if word.surprisal is None else f"{word.surprisal:.6f}"
        text, known = _escape_formula(word.word), "TRUE" if word.known else "FALSE"
        rows.append((score.line, position, text, surprisal, known, word.start, word.end))
    return rows


def format_predictions(predictions: Sequence["Prediction"]) -> str:
    """Format `predictions` as a bar chart on a terminal, and as TSV otherwise."""
    if not sys.stdout.isatty():
        return format_tsv((_escape_formula(p.word), f"{p.probability:.6g}") for p in predictions)
    rows = []
    for prediction in predictions:
        word = "<space>" if prediction.word == " " else prediction.word
        bar = _format_bar(prediction.probability / predictions[0].probability)
        rows.append([word, f"{prediction.probability:6.2%}", bar])
    return _format_table(rows, right_aligned_columns={1})


def _format_bar(fraction: float) -> str:
    full_block_count, eighths = divmod(round(8 * _MAX_BAR_WIDTH * fraction), 8)
    if not sys.stdout.encoding.lower().startswith("utf"):
        return "#" * full_block_count
    return "█" * full_block_count + _PARTIAL_BLOCKS[eighths]


def format_comparison(groups: list[list["RunSummary"]], config_keys: list[str]) -> str:
    """Format one row per run, with a blank row between groups of comparable runs."""
    header = ["rank", "run", *config_keys, *_METRIC_COLUMNS]
    rows = [header]
    for index, group in enumerate(groups):
        if index:
            rows.append([""] * len(header))
        losses = [run.best_validation_loss for run in group]
        for run, loss in zip(group, losses, strict=True):
            rank = str(1 + losses.index(loss)) if len(group) > 1 else _MISSING_VALUE
            values = [run.name, *map(run.flat_config.get, config_keys)]
            rows.append([rank, *map(_format_value_cell, values), *_format_metric_cells(run)])
    return _format_table(rows, right_aligned_columns=set(range(len(config_keys) + 2, len(header))))


def _format_value_cell(value: object) -> str:
    if value is None:
        return _MISSING_VALUE
    return _escape_formula(value) if isinstance(value, str) else str(value)


def _format_metric_cells(run: "RunSummary") -> list[str]:
    last_record = max(run.records, key=itemgetter("step"), default={"step": 0, "seconds": 0})
    return [
        f"{run.vocab_size:,}" if run.vocab_size else _MISSING_VALUE,
        f"{last_record['step']:,}",
        tqdm.format_interval(last_record["seconds"]),
        *_format_evaluation_cells(run.best_validation_record),
        *_format_evaluation_cells(run.test_record),
    ]


def _format_evaluation_cells(record: "MetricRecord | None") -> list[str]:
    from lmtrain.data.statistics import MAX_REPEAT_RATE
    from lmtrain.runs.metrics import format_perplexity

    if record is None or record["loss"] is None:
        return [_MISSING_VALUE, _MISSING_VALUE]
    suffix = " (partial)" if record["partial"] else ""
    if (record.get("repeat_rate") or 0) > MAX_REPEAT_RATE:
        suffix += f" ({record['repeat_rate']:.0%} repeated)"
    return [format_perplexity(record["loss"]) + suffix, f"{record['unknown_rate']:.2%}"]


def _format_table(rows: Sequence[Sequence[str]], right_aligned_columns: set[int]) -> str:
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(_compute_display_width, column)) for column in zip(*cells, strict=True)]

    def pad_cell(column_index: int, cell: str) -> str:
        padding = " " * (widths[column_index] - _compute_display_width(cell))
        return padding + cell if column_index in right_aligned_columns else cell + padding

    return "".join("  ".join(map(pad_cell, range(len(row)), row)).rstrip() + "\n" for row in cells)


def _compute_display_width(text: str) -> int:
    """Count terminal columns: 0 for combining and format characters, 2 for wide characters."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )
