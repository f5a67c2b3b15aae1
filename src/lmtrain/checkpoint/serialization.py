"""Read, verify and write checkpoint files, and the attachments that they refer to by digest.

They contain only tensors and built-in types, so loading one never executes code.
"""

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lmtrain.checkpoint.checksums import compute_checksum
from lmtrain.checkpoint.migrations import CheckpointContents, migrate_contents
from lmtrain.checkpoint.schema import validate_entries, validate_tensors
from lmtrain.errors import InputError, is_out_of_memory
from lmtrain.utils.files import open_atomic

FORMAT = "lmtrain"
FORMAT_VERSION = 7
# Users may remove these, to save disk space or for privacy, and keep the checksums.
_REMOVABLE_KEYS = ("training", "seen")


class CheckpointFile(NamedTuple):
    contents: CheckpointContents
    """Migrated to the current format."""
    format_version: int
    """Before migration."""
    attachments: dict[str, Any]
    """By digest, the values that an older format held in the checkpoint itself."""


def write_checkpoint(contents: CheckpointContents, path: Path) -> None:
    checksums = {key: compute_checksum(value) for key, value in contents.items()}
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "checksums": checksums}
    write_archive(header | contents, path)


def write_archive(value: Any, path: Path) -> None:
    # Given a path instead of a file, torch would store its name in the archive.
    with open_atomic(path) as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            # After a failed write, closing the archive raises again, which masks the OSError.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_checkpoint(path: Path) -> CheckpointFile:
    contents = _read_archive(path)
    if not isinstance(contents, dict) or contents.pop("format", None) != FORMAT:
        raise InputError(f"{path} is not an lmtrain checkpoint: its format key is not {FORMAT!r}")
    version = contents.pop("format_version", None)
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not an lmtrain checkpoint: its format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, but this lmtrain version supports "
            f"at most {FORMAT_VERSION}. Upgrade lmtrain"
        )
    contents.setdefault("training", None)
    try:
        validate_tensors(contents)
        _verify_checksums(contents, contents.pop("checksums", {}))
        attachments = migrate_contents(contents, version)
        validate_entries(contents)
    except ValueError as error:
        raise build_modified_error(path, str(error)) from None
    return CheckpointFile(contents, version, attachments)


def read_attachment(path: Path, digest: str) -> Any:
    """Return the value in `path`, or None if it is missing, corrupt or has another `digest`."""
    try:
        value = _read_archive(path)
        return value if compute_checksum(value) == digest else None
    except (OSError, InputError, ValueError):
        return None


def build_modified_error(path: Path | None, problem: str) -> InputError:
    return InputError(f"{path} was modified after saving: {problem}")


def _read_archive(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            # torch writes a CRC for each archive member, but does not verify it on load.
            corrupt_member = zipfile.ZipFile(file).testzip()
            if corrupt_member:
                raise zipfile.BadZipFile(corrupt_member)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # arbitrary bytes can raise any exception type
            if is_out_of_memory(error):
                raise
            raise InputError(f"{path} is corrupt or is not an lmtrain checkpoint") from error


def _verify_checksums(contents: CheckpointContents, checksums: Any) -> None:
    if not isinstance(checksums, dict):
        raise ValueError("checksums is not a dictionary")
    for key, expected_checksum in checksums.items():
        if key in _REMOVABLE_KEYS and contents.get(key) is None:
            continue
        if key not in contents:
            raise ValueError(f"{key} is missing")
        if compute_checksum(contents[key]) != expected_checksum:
            raise ValueError(f"{key} differs from its entry in checksums")
