"""Define the exceptions that the CLI reports without a traceback, and translate OOM errors."""

from collections.abc import Iterator
from contextlib import contextmanager

# torch has a dedicated exception type only for CUDA, so errors are matched by message: CUDA and
# MPS, the CPU allocator on Unix, the CPU allocator on Windows, and C++.
_OOM_SUBSTRINGS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


class LmtrainError(Exception):
    """Report an expected failure. The CLI prints the message and exits with `exit_status`."""

    exit_status = 1


class InputError(LmtrainError):
    """Report an invalid argument, config value or input file."""

    exit_status = 2


class Interrupted(LmtrainError):
    """Report that a signal stopped the run and that the run is saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        """Support pickling, which workers use to send exceptions to the parent process."""
        return Interrupted, (str(self), self.signal_number)


class OutOfMemoryError(LmtrainError):
    """Report a failed host or device allocation."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(substring in str(error) for substring in _OOM_SUBSTRINGS)
    return isinstance(error, MemoryError)


@contextmanager
def translate_oom_errors(operation: str, error_hint: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"out of memory {operation}. Any saved checkpoints are intact. {error_hint}"
        ) from error
