"""The result of one measurement, and the lock that keeps measurements from overlapping."""

from contextlib import contextmanager
from typing import NamedTuple

import portalocker


class Measurement(NamedTuple):
    token_count: int
    seconds: float
    warmup_seconds: float | None = None
    """The time that lmtrain took to compile and capture its training step."""
    warnings: tuple[str, ...] = ()
    peak_megabytes: float = 0.0


@contextmanager
def acquire_timing_lock(lock_path):
    """Block until this process holds an exclusive lock on `lock_path`, unless that is None."""
    if lock_path is None:
        yield
        return
    with lock_path.open("a") as file:
        portalocker.lock(file, portalocker.LOCK_EX)
        try:
            yield
        finally:
            portalocker.unlock(file)
