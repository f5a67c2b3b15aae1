"""Format a job's results as a row of a Markdown table, with medians over the repeats."""

from statistics import median

from bench.workloads import PEER_MODES

_COLUMNS = [
    "workload",
    "precision",
    "lmtrain, tokens/s",
    *(f"peer, {mode}" for mode in PEER_MODES),
    "ratio",
    "fraction of roofline",
    "peak MB, lmtrain",
    "peak MB, peer",
    "warm-up, s",
]
HEADER = f"| {' | '.join(_COLUMNS)} |\n{'| --- ' * len(_COLUMNS)}|"


def format_row(job, results):
    format_cells = _format_startup_cells if job.task == "start" else _format_throughput_cells
    cells = format_cells(results)
    note = " (unlike the peer)" if results.peers and job.differs_from_peer() else ""
    cells["workload"] = f"`{job.label}`{note}"
    if job.runs_model:
        cells["precision"] = results.precision
    return f"| {' | '.join(cells.get(column, '') for column in _COLUMNS)} |"


def _format_throughput_cells(results):
    throughput = _compute_throughput(results.lmtrain)
    cells = {
        "lmtrain, tokens/s": _format_throughput(throughput),
        "peak MB, lmtrain": f"{_compute_peak_megabytes(results.lmtrain):,.0f}",
    }
    for mode, measurements in results.peers.items():
        cells[f"peer, {mode}"] = _format_throughput(_compute_throughput(measurements))
    if peers := results.peers.values():
        cells["ratio"] = f"{throughput / max(map(_compute_throughput, peers)):.2f}x"
        # The minimum over the modes, since a compiled peer's memory includes the compiler's.
        cells["peak MB, peer"] = f"{min(map(_compute_peak_megabytes, peers)):,.0f}"
    if all(results.rooflines):
        cells["fraction of roofline"] = f"{throughput / median(results.rooflines):.0%}"
    # The first repeat only, since the later ones reuse its compilation cache.
    warmup_seconds = results.lmtrain[0].warmup_seconds
    if warmup_seconds is not None:
        cells["warm-up, s"] = f"{warmup_seconds:.1f}"
    return cells


def _format_startup_cells(results):
    seconds = median(measurement.seconds for measurement in results.lmtrain)
    cells = {"lmtrain, tokens/s": f"{seconds:.2f} s"}
    if "eager" in results.peers:
        import_seconds = median(measurement.seconds for measurement in results.peers["eager"])
        cells["peer, eager"] = f"{import_seconds:.2f} s"
        cells["ratio"] = f"{seconds - import_seconds:+.2f} s"
    return cells


def _compute_throughput(measurements):
    return median(measurement.token_count / measurement.seconds for measurement in measurements)


def _compute_peak_megabytes(measurements):
    return median(measurement.peak_megabytes for measurement in measurements)


def _format_throughput(tokens_per_second):
    """Round `tokens_per_second` to three significant digits."""
    return f"{float(f'{tokens_per_second:.3g}'):,.0f}"
