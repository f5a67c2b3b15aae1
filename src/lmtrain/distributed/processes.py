"""Manage worker processes, their ranks and their signals.

This module must not import torch, so that a new process installs its signal handlers immediately.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType, ModuleType
from typing import Any, Self, TypeVar

from tqdm import tqdm

from lmtrain.config.parsing import parse_overrides
from lmtrain.errors import InputError, Interrupted, LmtrainError

T = TypeVar("T")

_POLL_INTERVAL_SECONDS = 0.05
# The exit codes of a Windows process that ends on an unhandled signal, and on Ctrl-C.
_WINDOWS_SIGNAL_EXIT_CODES = (3, 0xC000013A) if sys.platform == "win32" else ()


@dataclass(frozen=True)
class RankInfo:
    """Identify a process within the whole job and, in the `local_` fields, within its node."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def get_torchrun_rank_info() -> RankInfo | None:
    # A cluster may set RANK and WORLD_SIZE for other programs, but only torchrun sets this.
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    variable_names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return RankInfo(*(int(os.environ[name]) for name in variable_names))


def apply_torchrun_devices(overrides: Sequence[str]) -> list[str]:
    """Return `overrides`, with `train.devices` set to the world size if run under torchrun."""
    rank_info = get_torchrun_rank_info()
    if rank_info is None:
        return list(overrides)
    other_overrides = []
    for override in overrides:
        devices = parse_overrides([override]).get("train.devices")
        if devices is None:
            other_overrides.append(override)
        elif devices.value not in (str(rank_info.world_size), str(rank_info.local_world_size)):
            raise InputError(
                f"train.devices must match the process count, got {devices.value}, but torchrun "
                f"started {rank_info.world_size} processes. Omit train.devices"
            )
    return [*other_overrides, f"train.devices={rank_info.world_size}"]


class StopSignalHandler:
    """Record SIGINT, SIGTERM or SIGHUP in `signal_number` instead of terminating the process."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for stop_signal in _get_stop_signals():
                previous_handler = signal.signal(stop_signal, self._record_signal)
                self._previous_handlers[stop_signal] = previous_handler
        return self

    def __exit__(self, *_: object) -> None:
        for stop_signal, handler in self._previous_handlers.items():
            signal.signal(stop_signal, handler)

    def _record_signal(self, signal_number: int, _: FrameType | None) -> None:
        # timeout(1) sends its signal twice, so a second signal must not abort the checkpoint save.
        self.signal_number = signal_number


def _get_stop_signals() -> list[signal.Signals]:
    signals = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, SIGHUP is ignored and must remain ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    # getsignal returns None for a handler installed outside Python, which cannot be restored.
    return [stop_signal for stop_signal in signals if signal.getsignal(stop_signal) is not None]


def run_processes(function: Callable[[int], T], process_count: int) -> T:
    """Call `function(rank)` in new processes. Return rank 0's result, or raise any rank's error."""
    context = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []
    connections: list[Any] = []  # of PipeConnection on Windows
    with StopSignalHandler() as signal_handler:
        try:
            for rank in range(process_count):
                connection, worker_connection = context.Pipe()
                arguments = pickle.dumps(function), rank, worker_connection
                new_process = context.Process(target=_run_worker, args=arguments)
                with _hide_main_module():
                    new_process.start()
                worker_connection.close()
                processes.append(new_process)
                connections.append(connection)
            result: T = _wait_for_workers(processes, connections, signal_handler)
            return result
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Prevent spawned processes from executing the caller's script, which they do not need."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _wait_for_workers(
    processes: list[BaseProcess], connections: list[Connection], signal_handler: StopSignalHandler
) -> Any:
    """Return rank 0's result once every rank has sent one. Forward a stop signal to all ranks."""
    results: dict[int, Any] = {}
    is_signal_forwarded = False
    while len(results) < len(processes):
        if signal_handler.signal_number and not is_signal_forwarded:
            is_signal_forwarded = True
            # On Windows, os.kill would terminate the workers before they save.
            for connection in connections:
                with suppress(ConnectionError):  # a dead worker is reported below
                    connection.send(signal_handler.signal_number)
        ready_connections = wait(connections, _POLL_INTERVAL_SECONDS)
        # Report a terminated worker before any exception, since it makes the other ranks fail.
        for rank in map(connections.index, ready_connections):  # type: ignore[arg-type]
            try:
                results[rank] = connections[rank].recv()
            except (EOFError, ConnectionError):
                raise _build_exit_error(rank, processes[rank], signal_handler) from None
        for result in results.values():
            if isinstance(result, Exception):
                raise result
    return results[0]


def _build_exit_error(
    rank: int, process: BaseProcess, signal_handler: StopSignalHandler
) -> LmtrainError:
    """Build the error for a worker that exited without sending a result."""
    process.join()
    exit_code = process.exitcode or 0
    signal_number = signal_handler.signal_number
    if signal_number and exit_code in (-signal_number, *_WINDOWS_SIGNAL_EXIT_CODES):
        return Interrupted("interrupted", signal_number)
    if exit_code < 0:
        cause = f"was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    else:
        cause = f"exited with status {exit_code}"
    return LmtrainError(
        f"worker {rank} {cause}, so the other workers were stopped. Saved checkpoints are intact"
    )


def _run_worker(pickled_function: bytes, rank: int, connection: Connection) -> None:
    """Call the function in a worker process, and send its result or exception to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports the interruption
    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which leaks on SIGKILL

    def monitor_parent() -> None:
        """Raise each signal that the parent forwards, and exit when the parent does."""
        with suppress(EOFError, OSError):
            while True:
                signal.raise_signal(connection.recv())
        os._exit(1)

    parent_monitor = threading.Thread(target=monitor_parent, daemon=True)
    parent_monitor.start()
    try:
        result = pickle.loads(pickled_function)(rank)
    except (LmtrainError, OSError) as error:
        result = error
    except Exception:
        result = LmtrainError(f"worker {rank} failed:\n{traceback.format_exc().rstrip()}")
    with suppress(OSError):
        sys.stderr.flush()
    connection.send(result)
    # Exiting now would cause connection errors on the other ranks, which could mask this result.
    parent_monitor.join()
