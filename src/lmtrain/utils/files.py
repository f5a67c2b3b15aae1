"""Write files atomically, read text files, and manage cache entries."""

import filecmp
import gzip
import hashlib
import io
import json
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

import platformdirs

from lmtrain.errors import InputError
from lmtrain.utils.console import log_message
from lmtrain.utils.decoding import decode_text, reject_utf_8

T = TypeVar("T")

# Small enough that processing one block fits in the CPU cache.
READ_BLOCK_BYTES = 1 << 16
_LINE_BLOCK_BYTES = 1 << 18
# Tokenizing a line for a trained model takes about 130 bytes of memory per character.
MAX_LINE_CHARACTERS = 1_000_000
_STALE_AGE_SECONDS = 3600
# ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
_WINDOWS_FILE_IN_USE_ERRORS = (5, 32)
_REPLACE_RETRY_COUNT, _REPLACE_RETRY_SECONDS = 300, 0.1


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` after it is fully written and synced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(_format_partial_name(path.name, uuid.uuid4().hex))
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            sync_descriptor(file.fileno())
        _replace_file(partial_path, path)
        _sync_directory(path.parent)
    except OSError as error:
        if error.errno and not error.filename:  # write errors have no filename
            error.filename = str(path)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def write_text_atomic(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text.encode())


def remove_partial_files(path: Path) -> None:
    """Delete the temporary files of killed writes to `path`. The caller must be its only writer."""
    for partial_path in path.parent.glob(_format_partial_name(path.name, "*")):
        partial_path.unlink()


def _format_partial_name(file_name: str, unique_id: str) -> str:
    return f".{file_name}.{unique_id}.partial"


def _replace_file(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`. Windows refuses while a process has either one open."""
    for _ in range(_REPLACE_RETRY_COUNT):
        try:
            source.replace(destination)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _WINDOWS_FILE_IN_USE_ERRORS:
                raise
        # A concurrent run that wrote the same token ids keeps them mapped until it ends.
        with suppress(OSError):
            if filecmp.cmp(source, destination, shallow=False):
                return
        time.sleep(_REPLACE_RETRY_SECONDS)
    raise InputError(
        f"cannot replace {destination}: it is read-only, or open in another program. Make it "
        "writable or close that program, and retry"
    )


def sync_descriptor(descriptor: int) -> None:
    """Make the writes to `descriptor` durable across a power failure."""
    if sys.platform == "darwin":  # its fsync does not flush the drive's write cache
        import fcntl

        with suppress(OSError):  # unsupported on some network file systems
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_directory(path: Path) -> None:
    """Make a rename in `path` durable across a power failure."""
    with suppress(OSError):  # unsupported on Windows and some network file systems
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def validate_text_length(character_count: int, description: str) -> None:
    if character_count > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{description} exceeds the limit of {MAX_LINE_CHARACTERS:,} characters. Split it, or "
            "measure the perplexity of a long text with eval --text"
        )


def normalize_newlines(text: str) -> str:
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)


def read_text(
    path: Path,
    encoding: str = "utf-8",
    *,
    error_hint: str,
    progress_callback: Callable[[int], object] | None = None,
    rejects_utf_8: bool = True,
) -> Iterator[str]:
    """Yield the text of `path` in chunks, with normalized newlines. A BOM overrides `encoding`.

    `error_hint` is appended to the error message if the file is binary or fails to decode.
    `progress_callback` receives the number of bytes read from disk since its previous call.
    With `rejects_utf_8`, UTF-8 text that another `encoding` would misdecode is an error.
    """
    with path.open("rb") as file:
        blocks = _read_blocks(file, is_gzipped(path), READ_BLOCK_BYTES, progress_callback)
        if rejects_utf_8:
            blocks = reject_utf_8(blocks, path, encoding)
        yield from decode_text(blocks, path, encoding, error_hint)


def read_line_batches(path: Path | None, encoding: str, *, error_hint: str) -> Iterator[list[str]]:
    """Yield batches of lines from `path`, or from standard input if it is None.

    Each batch holds the lines completed by one read, so interactive input is not delayed.
    """
    source, line_count, partial_line = path or "standard input", 0, ""
    with path.open("rb") if path else nullcontext(cast(BufferedReader, sys.stdin.buffer)) as file:
        blocks = _read_blocks(file, bool(path and is_gzipped(path)), _LINE_BLOCK_BYTES, None)
        blocks = reject_utf_8(blocks, source, encoding)
        for chunk in decode_text(blocks, source, encoding, error_hint):
            lines = (partial_line + chunk).split("\n")
            # The other lines are shorter than one block.
            validate_text_length(len(lines[0]), f"line {line_count + 1:,} of {source}")
            partial_line = lines.pop()
            line_count += len(lines)
            if lines:
                yield lines
    if partial_line:
        yield [partial_line]


def _read_blocks(
    file: BufferedReader,
    is_compressed: bool,
    block_bytes: int,
    progress_callback: Callable[[int], object] | None,
) -> Iterator[bytes]:
    read_block = gzip.GzipFile(fileobj=file).read if is_compressed else file.read1
    previous_offset = 0
    while block := read_block(block_bytes):
        if progress_callback:
            progress_callback(file.tell() - previous_offset)
            previous_offset = file.tell()
        yield block


def compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    directory = os.environ.get("LMTRAIN_CACHE") or platformdirs.user_cache_dir("lmtrain")
    return Path(directory).expanduser()


def get_token_cache_directory() -> Path:
    return get_cache_directory() / "tokens"


def get_or_compute_cached(
    key: str, compute_value: Callable[[], T], is_valid: Callable[[T], bool] = lambda _: True
) -> T:
    """Return the JSON value cached under `key`. If it is missing or invalid, compute and cache it.

    An entry holds a digest of its key and value, which exposes an edited or renamed file.
    Needs no lock: the write is atomic, and every writer computes the same value for a key.
    """
    entry_path = get_token_cache_directory() / f"{key}.json"
    if entry_path.exists():
        with suppress(FileNotFoundError, ValueError, TypeError):
            digest, cached_value = json.loads(entry_path.read_bytes())
            if digest == compute_digest(key, cached_value) and is_valid(cached_value):
                return cast(T, cached_value)
        log_message(f"Rebuilding the corrupt cache entry {entry_path.with_suffix('')}.")
    # Delete only old temporary files. Recent ones may belong to a concurrent writer.
    for partial_path in entry_path.parent.glob(_format_partial_name("*", "*")):
        with suppress(OSError):  # another writer may rename or delete it first
            if time.time() - partial_path.stat().st_mtime > _STALE_AGE_SECONDS:
                partial_path.unlink()
    value = compute_value()
    write_text_atomic(entry_path, json.dumps([compute_digest(key, value), value]))
    return value
