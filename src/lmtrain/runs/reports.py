"""Compare and plot runs. matplotlib is slow to import, so it is imported on first use."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lmtrain.config.schema import Config
from lmtrain.errors import InputError
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.runs.directory import RunDirectory
from lmtrain.runs.metrics import MetricRecord, get_evaluation_protocol, group_validations
from lmtrain.utils.console import escape_character, escape_control_characters
from lmtrain.utils.files import open_atomic

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_IMAGE_FORMATS = ("png", "svg", "pdf")
_MAX_LEGEND_NAME_LENGTH = 40
# Below this ratio of maximum to minimum, a logarithmic axis has too few ticks.
_MIN_LOG_SCALE_RATIO = 4
# matplotlib overflows on values near the float maximum, which a diverged run can reach.
_MAX_PLOTTED_VALUE = 1e30


@dataclass(frozen=True)
class RunSummary:
    name: str
    flat_config: dict[str, Any]
    records: list[MetricRecord]
    vocab_size: int | None
    comparison_key: Hashable
    """Equal for runs whose perplexities are comparable."""

    @classmethod
    def load(cls, path: Path) -> Self:
        directory = RunDirectory(path)
        config = directory.load_saved_config()
        if config is None:
            raise InputError(
                f"{path} is not a run directory: it has no config.yaml written by lmtrain"
            )
        records = directory.metrics.read_records()
        checkpoint_paths = (directory.best_checkpoint_path, directory.last_checkpoint_path)
        checkpoint_path = next(filter(Path.exists, checkpoint_paths), None)
        if checkpoint_path is None:
            return cls(str(path), config.to_flat_dict(), records, None, comparison_key=object())
        checkpoint = Checkpoint.load(checkpoint_path)
        vocabulary, fingerprints = checkpoint.vocabulary, checkpoint.fingerprints
        key: Hashable = vocabulary.fingerprint, fingerprints["valid"], fingerprints["test"]
        validations = group_validations(records)[-1]
        protocol = get_evaluation_protocol(validations[-1]) if validations else None
        key = key, protocol, _list_context_overrides(config)
        return cls(str(path), config.to_flat_dict(), records, len(vocabulary), key)

    @property
    def validations(self) -> list[MetricRecord]:
        """Return the validation records of the latest evaluation settings."""
        return group_validations(self.records)[-1]

    @property
    def best_validation_record(self) -> MetricRecord | None:
        records = _select_records(self.validations, "valid", "loss")
        return min(records, key=lambda record: record["loss"], default=None)

    @property
    def best_validation_loss(self) -> float:
        record = self.best_validation_record
        return record["loss"] if record else math.inf

    @property
    def test_record(self) -> MetricRecord | None:
        """Return the test record, or None if there is none or training continued after it."""
        return self.records[-1] if self.records and self.records[-1]["split"] == "test" else None


def _list_context_overrides(config: Config) -> Hashable:
    """Return the settings by which evaluation departs from the context of training."""
    changes = vars(config.eval_context).items() - vars(config.train_context).items()
    return frozenset(changes), config.eval.stride


def group_comparable_runs(paths: Sequence[Path]) -> list[list[RunSummary]]:
    """Group the runs in the order of `paths`, and sort each group by validation loss."""
    groups: dict[Hashable, list[RunSummary]] = {}
    for run in map(RunSummary.load, dict.fromkeys(paths)):
        key = run.comparison_key if run.best_validation_record else object()
        groups.setdefault(key, []).append(run)
    return [sorted(group, key=lambda run: run.best_validation_loss) for group in groups.values()]


def find_differing_keys(runs: Sequence[RunSummary]) -> list[str]:
    """Return the config keys whose values differ among the `runs` that have them."""
    keys = dict.fromkeys(key for run in runs for key in run.flat_config)
    return [
        key
        for key in keys
        if len({str(run.flat_config[key]) for run in runs if key in run.flat_config}) > 1
    ]


def plot_training_curves(records: list[MetricRecord], path: Path) -> None:
    from matplotlib.ticker import MaxNLocator

    with _open_figure(path, width=8, height=6.5) as figure:
        all_axes = figure.subplots(3, sharex=True, height_ratios=(3, 1, 1))
        perplexity_axes, lr_axes, throughput_axes = all_axes
        *earlier_groups, validations = group_validations(records)
        curves = [(records, "train", "training", ".-"), (validations, "valid", "validation", "o-")]
        curves += [
            (group, "valid", "validation, earlier settings", "x:") for group in earlier_groups
        ]
        for selected, split, name, style in curves:
            series = _extract_series(selected, split, "perplexity")
            perplexity_axes.plot(
                *series, style, label=name + _format_legend_suffix(selected, split)
            )
        _configure_perplexity_axis(perplexity_axes, "perplexity")
        perplexity_axes.legend()
        lr_axes.plot(*_extract_series(records, "train", "lr"), ".-")
        lr_axes.set(ylabel="learning rate")
        steps, throughputs = _extract_series(records, "train", "tokens_per_second")
        throughput_axes.plot(steps, throughputs, ".-")
        y_limits = (0, 1.2 * max(throughputs, default=1))
        throughput_axes.set(xlabel="step", ylabel="tokens per second", ylim=y_limits)
        throughput_axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_run_comparison(groups: Sequence[Sequence[RunSummary]], path: Path) -> None:
    """Plot validation perplexity by step and by time, one row per group, and save to `path`."""
    with _open_figure(path, width=10, height=0.4 + 3.4 * len(groups)) as figure:
        axes_rows = figure.subplots(len(groups), 2, sharey="row", squeeze=False)
        for (step_axes, time_axes), group in zip(axes_rows, groups, strict=True):
            for run in group:
                steps, perplexities = _extract_series(run.validations, "valid", "perplexity")
                (line,) = step_axes.plot(steps, perplexities, "o-", markersize=4)
                seconds, _ = _extract_series(
                    run.validations, "valid", "perplexity", x_field="seconds"
                )
                minutes = [elapsed / 60 for elapsed in seconds]
                time_axes.plot(minutes, perplexities, "o-", markersize=4, color=line.get_color())
            # Passed to legend(), which ignores a line's own label if it starts with an underscore.
            labels = [
                _format_legend_name(run.name) + _format_legend_suffix(run.validations, "valid")
                for run in group
            ]
            time_axes.legend(time_axes.lines, labels, fontsize="small").set_in_layout(False)
            _configure_perplexity_axis(step_axes, "validation perplexity")
            step_axes.set(xlabel="step")
            time_axes.set(xlabel="minutes")


@contextmanager
def _open_figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yield a new figure, and save it atomically to `path` on exit."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    image_format = path.suffix.lower()[1:]
    if image_format not in _IMAGE_FORMATS:
        raise InputError(f"plot file name must end in .{' or .'.join(_IMAGE_FORMATS)}, got {path}")
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        for axes in figure.axes:
            axes.grid(alpha=0.3, which="both")
        with open_atomic(path) as file:
            figure.savefig(file, format=image_format, dpi=110)


def _select_records(records: list[MetricRecord], split: str, field: str) -> list[MetricRecord]:
    return [record for record in records if record["split"] == split and record[field] is not None]


def _extract_series(
    records: list[MetricRecord], split: str, y_field: str, x_field: str = "step"
) -> tuple[list[float], list[float]]:
    selected = _select_records(records, split, y_field)
    y_values = [min(record[y_field], _MAX_PLOTTED_VALUE) for record in selected]
    return [record[x_field] for record in selected], y_values


def _configure_perplexity_axis(axes: "Axes", label: str) -> None:
    from matplotlib.ticker import LogFormatter

    axes.set(ylabel=label)
    if axes.dataLim.ymax < _MIN_LOG_SCALE_RATIO * axes.dataLim.ymin:
        return
    axes.set(yscale="log")
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 1)))


def _format_legend_name(name: str) -> str:
    """Escape the characters of `name` that the font lacks, and truncate it from the left."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    font = get_font(findfont(FontProperties()))
    escaped_name = "".join(
        character if font.get_char_index(ord(character)) else escape_character(character)
        for character in escape_control_characters(name)
    )
    if len(escaped_name) <= _MAX_LEGEND_NAME_LENGTH:
        return escaped_name
    return "\u2026" + escaped_name[1 - _MAX_LEGEND_NAME_LENGTH :]


def _format_legend_suffix(records: list[MetricRecord], split: str) -> str:
    """Describe whether any evaluation of `split` is partial, and its latest unknown rate."""
    selected = [record for record in records if record["split"] == split]
    suffix = " (partial)" if any(record.get("partial") for record in selected) else ""
    unknown_rates = [record["unknown_rate"] for record in selected if "unknown_rate" in record]
    return suffix + (f", {unknown_rates[-1]:.1%} unknown" if unknown_rates else "")
