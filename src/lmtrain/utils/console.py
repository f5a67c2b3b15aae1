"""Write log messages and progress bars to standard error."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

_PROGRESS_LOG_INTERVAL_SECONDS = 5
# C0 and C1 controls, line and paragraph separators, bidirectional controls, and surrogates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_is_output_disabled = False


def disable_console_output() -> None:
    """Disable console output in this process. Called on every rank except 0."""
    global _is_output_disabled
    _is_output_disabled = True


def quote_argument(argument: str) -> str:
    """Quote `argument` for this system's shell."""
    return subprocess.list2cmdline([argument]) if os.name == "nt" else shlex.quote(argument)


def is_terminal_output() -> bool:
    return not _is_output_disabled and sys.stderr.isatty()


def escape_character(character: str) -> str:
    return character.encode("unicode_escape").decode()


def escape_control_characters(text: str, allowed_characters: str = "") -> str:
    """Replace control characters, except `allowed_characters`, with escapes such as \\x1b."""
    return _CONTROL_CHARACTERS.sub(
        lambda match: match[0] if match[0] in allowed_characters else escape_character(match[0]),
        text,
    )


def log_message(message: str) -> None:
    """Print `message` above any progress bars."""
    if not _is_output_disabled:
        # SIGINT also terminates `tee`, and SIGHUP means that the terminal is closed. A failed
        # write must not prevent the checkpoint save that follows.
        with suppress(OSError):
            tqdm.write(escape_control_characters(message, allowed_characters="\n"), file=sys.stderr)


def create_progress_bar(*, disabled: bool = False, **options: Any) -> "tqdm[Any]":
    """Create a tqdm bar that is displayed only on a terminal and is cleared when closed."""
    disabled = disabled or not is_terminal_output()
    return tqdm(disable=disabled, leave=False, dynamic_ncols=True, **options)


@contextmanager
def track_byte_progress(description: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that updates a progress bar or, without a terminal, logs periodically."""
    completed_bytes, last_log_time = 0, time.monotonic()

    def update_progress(byte_count: int) -> None:
        nonlocal completed_bytes, last_log_time
        completed_bytes += byte_count
        bar.update(byte_count)
        if bar.disable and time.monotonic() - last_log_time > _PROGRESS_LOG_INTERVAL_SECONDS:
            total_size = tqdm.format_sizeof(total_bytes, "B")
            log_message(f"{description}: {completed_bytes / total_bytes:.0%} of {total_size}")
            last_log_time = time.monotonic()

    label = escape_control_characters(description)
    with create_progress_bar(desc=label, total=total_bytes, unit="B", unit_scale=True) as bar:
        yield update_progress
