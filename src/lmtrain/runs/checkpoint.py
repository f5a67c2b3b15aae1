"""Define `Checkpoint`: model weights, config, vocabulary and optional training state.

A checkpoint file is meant to be shared. The user's paths stay in config.yaml, and whatever reveals
the training text's word order stays in attachments: files beside it, which it refers to by digest.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from lmtrain.checkpoint.migrations import CheckpointContents, list_later_config_keys
from lmtrain.checkpoint.serialization import (
    FORMAT_VERSION,
    build_modified_error,
    read_attachment,
    read_checkpoint,
    write_archive,
    write_checkpoint,
)
from lmtrain.config.resolution import restore_config
from lmtrain.config.schema import FIELDS, Config
from lmtrain.config.validation import is_same_run
from lmtrain.data.corpus import OMITTED_PATH, Split
from lmtrain.data.sources import resolve_absolute_source
from lmtrain.data.statistics import TrainingSketches
from lmtrain.data.tokenization import UNK, get_start_token
from lmtrain.data.vocabulary import Vocabulary
from lmtrain.errors import InputError
from lmtrain.models.weights import Weights, validate_weights
from lmtrain.runs.directory import RunDirectory, find_checkpoint_file
from lmtrain.utils.console import log_message
from lmtrain.utils.files import get_token_cache_directory

_PRIVATE_KEYS = ("data.source", "train.init_from", "train.prompt")


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    """Without its run's config.yaml, a path is `OMITTED_PATH`."""
    vocabulary: Vocabulary
    fingerprints: dict[str, str]
    """Hash of each split's tokens, by split name."""
    step: int
    weights: Weights
    valid_unknown_rate: float | None
    """The unknown rate of the validation split. None in formats before 7."""
    sketch_digest: str | None
    """Identifies the attachment that holds the `TrainingSketches`."""
    sketches: TrainingSketches | None = None
    """That attachment, if it was found."""
    training: dict[str, Any] | None = None
    """Remaining state needed to resume training. Omitted from best.pt to reduce its size."""
    recurrent_state: dict[str, Any] | None = None
    """The attachment of `training["recurrent_state_digest"]`, if it was found."""
    cache: dict[str, float] | None = None
    """Tuned `sharpness` and `weight` of the neural cache, or None before tuning."""
    path: Path | None = None
    """File from which the checkpoint was loaded."""
    format_version: int = FORMAT_VERSION
    """Format of that file."""

    def save(self, path: Path) -> None:
        """Write the file `path` and, with `training`, the recurrent state beside it."""
        contents = {
            "config": _omit_private_values(self.config),
            "vocabulary": self.vocabulary.words,
            "fingerprints": self.fingerprints,
            "step": self.step,
            "weights": self.weights,
            "valid_unknown_rate": self.valid_unknown_rate,
            "sketch_digest": self.sketch_digest,
            "training": self.training,
            "cache": self.cache,
        }
        if not self.training:
            write_checkpoint(contents, path)
            return
        # In this order, the file at `path` has its recurrent state after a kill at any moment.
        directory, digest = RunDirectory(path.parent), self.training["recurrent_state_digest"]
        if self.recurrent_state:
            write_archive(self.recurrent_state, directory.get_recurrent_state_path(digest))
        write_checkpoint(contents, path)
        directory.remove_other_recurrent_states(digest)

    def save_sketches(self, directory: RunDirectory | None = None) -> None:
        """Write `sketches` to `directory`, and to the cache, for copies of the checkpoint."""
        if not (self.sketches and self.sketch_digest):
            return
        if directory and not read_attachment(directory.sketch_path, self.sketch_digest):
            write_archive(self.sketches, directory.sketch_path)
        with suppress(OSError):  # the cache may be read-only
            write_archive(self.sketches, _get_cached_sketch_path(self.sketch_digest))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load the checkpoint file `path`, or best.pt if `path` is a run directory."""
        path = find_checkpoint_file(path)
        contents, format_version, attachments = read_checkpoint(path)
        try:
            config = _parse_config(contents["config"], format_version)
            _validate_model(contents, config)
        except (InputError, ValueError) as error:
            raise build_modified_error(path, str(error)) from None
        directory = RunDirectory(path.parent)
        if not directory.config_path.exists():
            directory = RunDirectory(path.resolve().parent)  # `path` may be a symbolic link

        def find_attachment(digest: str, *paths: Path) -> Any:
            values = (read_attachment(attachment_path, digest) for attachment_path in paths)
            return attachments.get(digest) or next(filter(None, values), None)

        contents["config"] = _restore_private_values(config, directory)
        contents["vocabulary"] = Vocabulary(contents["vocabulary"])
        if digest := contents["sketch_digest"]:
            paths = directory.sketch_path, _get_cached_sketch_path(digest)
            contents["sketches"] = find_attachment(digest, *paths)
        if digest := contents["training"] and contents["training"]["recurrent_state_digest"]:
            state_path = directory.get_recurrent_state_path(digest)
            contents["recurrent_state"] = find_attachment(digest, state_path)
        return cls(**contents, path=path, format_version=format_version)

    def drop_training_state(self) -> Self:
        return replace(self, training=None, recurrent_state=None)

    @property
    def is_recurrent_state_missing(self) -> bool:
        has_digest = self.training and self.training["recurrent_state_digest"]
        return bool(has_digest) and not self.recurrent_state

    def matches_split_fingerprint(self, split: Split) -> bool:
        return split.fingerprint == self.fingerprints.get(split.name)

    def warn_if_split_changed(self, split: Split, source: str) -> None:
        if not self.matches_split_fingerprint(split):
            log_message(
                f"Note: in {source}, the {split.name} text differs from the one recorded in the "
                "checkpoint."
            )

    def move_weights_into(self, model: torch.nn.Module) -> None:
        """Load `weights` into `model`, then clear them so that memory holds only one copy."""
        model.load_state_dict(self.weights)
        self.weights.clear()


def _get_cached_sketch_path(digest: str) -> Path:
    return get_token_cache_directory() / f"{digest}.sketch"


def _omit_private_values(config: Config) -> dict[str, Any]:
    source = resolve_absolute_source(config.data.source)  # a corpus name stays a name
    return config.to_flat_dict() | {
        "data.source": OMITTED_PATH if Path(source).is_absolute() else source,
        "train.init_from": config.train.init_from and OMITTED_PATH,
        "train.prompt": None,
    }


def _restore_private_values(config: Config, directory: RunDirectory) -> Config:
    """Take them from the config.yaml in `directory`, if it belongs to the run of `config`."""
    with suppress(InputError, OSError):
        run_config = directory.load_saved_config()
        if run_config and is_same_run(config, run_config):
            return config.replace_values({key: run_config[key] for key in _PRIVATE_KEYS})
    return config


def _parse_config(values: dict[str, Any], format_version: int) -> Config:
    """Require every key of `format_version`: a default would silently change the results."""
    for key in values:
        if key not in FIELDS:
            raise ValueError(f"config has the unknown key {key}. It may need a newer lmtrain")
    config = restore_config(values)
    optional_keys = list_later_config_keys(format_version)
    for key in config.to_flat_dict():
        if key not in values and key not in optional_keys:
            raise ValueError(f"config key {key} is missing")
    return config


def _validate_model(contents: CheckpointContents, config: Config) -> None:
    words, training = contents["vocabulary"], contents["training"]
    for token in (UNK, get_start_token(config.data)):
        if token not in words:
            raise ValueError(f"vocabulary has no {token}")
    weights_by_key = {"weights": contents["weights"]}
    if training and (config.train.average or training["unaveraged"]):
        weights_by_key["training.unaveraged"] = training["unaveraged"] or {}
    for key, weights in weights_by_key.items():
        try:
            validate_weights(weights, config.model, len(words), config.train.bptt)
        except ValueError as error:
            raise ValueError(f"{key} does not match config and vocabulary: {error}") from None
