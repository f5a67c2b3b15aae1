"""The Python API. Each function validates its settings before the slow import of torch."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lmtrain.config.resolution import ConfigRequest, validate_overrides
from lmtrain.config.validation import validate_training_config
from lmtrain.errors import InputError

if TYPE_CHECKING:
    from lmtrain.inference.evaluation import Evaluation
    from lmtrain.inference.model import Model

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, object] | Sequence[str]
"""Either {"optimizer.lr": 3e-4} or ["optimizer.lr=3e-4"]."""


@dataclass(frozen=True)
class Run:
    """A finished run. It is path-like, and refers to its directory, `folder`."""

    folder: Path
    test: "Evaluation"

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    config: PathLike | Mapping[str, object],
    overrides: Overrides = (),
    *,
    work_dir: PathLike | None = None,
) -> Run:
    """Train with `config`, a YAML file, a bundled config's name or a dictionary, and `overrides`.

    The run is written to `work_dir`, or by default to a new directory in runs/.
    """
    launch_time = time.monotonic()
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(
            "config must be a path, a bundled config's name or a dictionary, got "
            f"{type(config).__name__}"
        )
    source = config if isinstance(config, Mapping) else os.fspath(config)
    config_name = Path(source).stem if isinstance(source, str) else "config"
    request = ConfigRequest.load(source, _format_overrides(overrides))
    validate_training_config(request.config)

    from lmtrain.training.run import start_run
    from lmtrain.utils.runtime import preserve_rng_state, use_default_torch_settings

    run_path = None if work_dir is None else _expand_path(work_dir)
    with use_default_torch_settings(), preserve_rng_state():
        return Run(*start_run(request, run_path, config_name, launch_time))


def resume(folder: PathLike, overrides: Overrides = ()) -> Run:
    """Continue or extend the run in the directory `folder`, with `overrides`."""
    launch_time = time.monotonic()
    arguments, run_path = _format_overrides(overrides), _expand_path(folder)
    validate_overrides(arguments)

    from lmtrain.training.resume import resume_run
    from lmtrain.utils.runtime import preserve_rng_state, use_default_torch_settings

    with use_default_torch_settings(), preserve_rng_state():
        return Run(run_path, resume_run(run_path, arguments, launch_time))


def load(path: PathLike, overrides: Overrides = ()) -> "Model":
    """Load the checkpoint file `path`, or the best checkpoint of the run directory `path`."""
    arguments = _format_overrides(overrides)
    validate_overrides(arguments)

    from lmtrain.inference.model import Model

    return Model(_expand_path(path), arguments)


def evaluate(
    path: PathLike,
    overrides: Overrides = (),
    *,
    split: Literal["valid", "test"] | None = None,
    text: PathLike | None = None,
) -> "Evaluation":
    """Evaluate as `load(path, overrides).evaluate(...)` does, but also accept `train.devices`."""
    arguments = _format_overrides(overrides)
    validate_overrides(arguments)

    from lmtrain.inference.loading import evaluate_checkpoint
    from lmtrain.utils.runtime import use_default_torch_settings

    text_path = None if text is None else _expand_path(text)
    with use_default_torch_settings():
        return evaluate_checkpoint(_expand_path(path), split, text_path, arguments)


def _expand_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path, got {type(path).__name__}")
    return Path(path).expanduser()


def _format_overrides(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        is_collection = isinstance(overrides, Iterable) and not isinstance(overrides, str)
        items = list(overrides) if is_collection else [overrides]
        if not all(isinstance(item, str) for item in items):
            raise InputError(
                f"overrides must be a dictionary or a list of key=value strings, got {overrides!r}"
            )
        return list(map(str, items))
    arguments = []
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            arguments += [f"{key}.{argument}" for argument in _format_overrides(value)]
        elif isinstance(value, list | tuple):
            arguments.append(f"{key}=[{','.join(map(str, value))}]")
        else:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            arguments.append(f"{key}={'null' if value is None else text}")
    return arguments
