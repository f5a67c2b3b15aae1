"""Manage a run directory's paths and lock. No file stores the path, so it can be moved."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import portalocker

from lmtrain.config.resolution import format_config_yaml, load_run_config
from lmtrain.config.schema import Config
from lmtrain.errors import InputError
from lmtrain.runs.metrics import MetricsFile
from lmtrain.utils.files import remove_partial_files, write_text_atomic


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        self.log_path = path / "train.log"
        self.metrics = MetricsFile(path / "metrics.jsonl")
        self.curves_path = path / "curves.png"
        self.tensorboard_path = path / "tensorboard"
        self.last_checkpoint_path = path / "last.pt"
        self.best_checkpoint_path = path / "best.pt"
        self.sketch_path = path / "sketch.bin"
        self._lock_path = path / ".lock"
        self._checkpoint_paths = (self.last_checkpoint_path, self.best_checkpoint_path)
        report_paths = (self.log_path, self.metrics.path, self.curves_path)
        data_paths = (self.config_path, self.sketch_path)
        self._output_paths = (*self._checkpoint_paths, *data_paths, *report_paths)

    def get_recurrent_state_path(self, digest: str) -> Path:
        return self.path / f"recurrent-state-{digest[:16]}.bin"

    def remove_other_recurrent_states(self, digest: str | None) -> None:
        for path in self.path.glob(self.get_recurrent_state_path("?" * 16).name):
            if not digest or path != self.get_recurrent_state_path(digest):
                path.unlink()

    @classmethod
    def create_numbered(cls, base_path: Path) -> Self:
        """Create the first of `base_path`, `base_path-2`, `base_path-3`, ... that is unused."""
        base_path.parent.mkdir(parents=True, exist_ok=True)
        path, suffixes = base_path, itertools.count(2)
        while True:
            with suppress(FileExistsError):
                path.mkdir()
                return cls(path)
            path = base_path.with_name(f"{base_path.name}-{next(suffixes)}")

    def load_saved_config(self, overrides: Sequence[str] = ()) -> Config | None:
        """Load config.yaml with `overrides`. Return None if it is missing or user-written."""
        if not self.config_path.is_file():
            return None
        marker_paths = (self._lock_path, self.log_path, *self._checkpoint_paths)
        if not any(path.exists() for path in marker_paths):
            # With no other run files, only its exact formatting shows that lmtrain wrote it.
            canonical_yaml = format_config_yaml(load_run_config(self.config_path))
            if self.config_path.read_bytes() != canonical_yaml.encode():
                return None
        return load_run_config(self.config_path, overrides)

    def validate_unused(self) -> None:
        """Raise `InputError` if starting a run here would overwrite a file."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--work-dir must be a directory, got the file {self.path}")
        for path in self._output_paths:
            if path.exists():
                is_resumable = path in self._checkpoint_paths
                raise InputError(
                    f"{self.path} already contains {path.name}. Choose another --work-dir"
                    + (", or continue that run with lmtrain resume" if is_resumable else "")
                )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory against other writers, and delete the partial files of killed ones."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock_path.open("a") as lock_file:
            try:
                portalocker.lock(lock_file, portalocker.LOCK_EX | portalocker.LOCK_NB)
            except portalocker.AlreadyLocked:
                raise InputError(f"another process is training in {self.path}") from None
            except portalocker.LockException as error:
                raise InputError(
                    f"{self.path} is on a file system that cannot lock files ({error.strerror}), "
                    "so a concurrent run could overwrite it. Mount Lustre with -o flock, or NFS "
                    "with -o lock and a running lock service, or use another file system"
                ) from None
            for path in (*self._output_paths, self.get_recurrent_state_path("*")):
                remove_partial_files(path)
            yield

    def write_config(self, config: Config) -> None:
        """Write config.yaml, which identifies a run directory. Call before writing other files."""
        write_text_atomic(self.config_path, format_config_yaml(config))
        if not self.log_path.exists():
            values = config.to_flat_dict()
            self.append_log("\n".join(f"{key}: {value}" for key, value in values.items()))

    def append_log(self, line: str) -> None:
        with self.log_path.open("a", encoding="utf-8", errors="backslashreplace") as log_file:
            print(line, file=log_file)


def find_checkpoint_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    directory = RunDirectory(path)
    if directory.best_checkpoint_path.exists():
        return directory.best_checkpoint_path
    if directory.last_checkpoint_path.exists():
        raise InputError(
            f"{path} has no best.pt, which is written at the first validation. "
            f"To use the latest weights, pass {directory.last_checkpoint_path}"
        )
    raise InputError(f"{path} contains no checkpoint")
