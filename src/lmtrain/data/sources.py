"""Resolve `data.source` to the files of each split."""

import gzip
import hashlib
import os
import re
import unicodedata
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lmtrain.config.schema import DataConfig
from lmtrain.data.datasets import (
    HELD_OUT_SPLITS,
    NAMED_CORPORA,
    SPLITS,
    build_python_docs_splits,
    download_corpus,
)
from lmtrain.data.tokenization import ENCODING_ERROR_HINT, decode_file
from lmtrain.errors import InputError
from lmtrain.utils.console import log_message
from lmtrain.utils.decoding import BinaryFileError, EncodingError, is_utf_8
from lmtrain.utils.files import (
    compute_digest,
    compute_file_digest,
    get_cache_directory,
    is_gzipped,
    read_text,
    write_text_atomic,
)

_PYTHON_DOCS = "python-docs"
_CORPUS_NAMES = (*NAMED_CORPORA, _PYTHON_DOCS)
_SPLIT_BY_ALIAS = {split: split for split in SPLITS}
_SPLIT_BY_ALIAS |= dict.fromkeys(("val", "dev", "validation"), "valid")
_RUN_OUTPUT_NAMES = (
    "config.yaml",
    "train.log",
    "metrics.jsonl",
    "curves.png",
    "last.pt",
    "best.pt",
    "tensorboard",
    "sketch.bin",
    "recurrent-state-*.bin",
)


@dataclass(frozen=True)
class FileGroup:
    """List the files at or under `path` that are concatenated into one text, in read order."""

    path: Path
    digests: dict[Path, str]


@dataclass
class Source:
    file_groups: dict[str, FileGroup] = field(default_factory=dict)
    """Files by split name, without entries for `derived_splits`."""
    derived_splits: tuple[str, ...] = ()
    """Splits that have no files and are held out from the training text."""
    skipped_paths: dict[str, list[Path]] = field(default_factory=dict)
    """Paths that are not read, keyed by the reason."""


def resolve_absolute_source(source: str) -> str:
    """Return `source` as a corpus name or absolute path, valid in any working directory."""
    return _match_corpus_name(source) or str(Path(source).expanduser().resolve())


def resolve_source(config: DataConfig, split_names: Sequence[str] = SPLITS) -> Source:
    """Find the files needed for `split_names`, downloading a named corpus if necessary."""
    corpus_name = _match_corpus_name(config.source)
    root = _prepare_named_corpus(corpus_name) if corpus_name else _parse_source_path(config.source)
    candidates = {split: _find_split_path(root, split) for split in SPLITS if root.is_dir()}
    split_paths = {split: path for split, path in candidates.items() if path}
    missing = [split for split in split_names if split not in split_paths]
    if corpus_name and missing:
        raise InputError(f"data.source: {root} has no {missing[0]} file, such as {missing[0]}.txt")

    derived_splits = tuple(split for split in HELD_OUT_SPLITS if split not in split_paths)
    source = Source(derived_splits=derived_splits)
    for split in dict.fromkeys("train" if name in derived_splits else name for name in split_names):
        held_out_paths = [] if split in split_paths else list(split_paths.values())
        source.file_groups[split] = _collect_files(
            split_paths.get(split, root), held_out_paths, config.encoding, source.skipped_paths
        )

    if corpus_name:
        _warn_on_checksum_mismatch(corpus_name, source)
    elif "train" in split_paths and derived_splits:
        entries = _list_user_entries(root)
        unread_paths = [path for path in entries if path not in split_paths.values()]
        if unread_paths:
            source.skipped_paths[f"the training text is {split_paths['train'].name}"] = unread_paths
    elif "train" not in split_paths and "train" in source.file_groups:
        _validate_no_split_names(source.file_groups["train"])
    return source


def validate_source_encoding(source: Source, config: DataConfig) -> None:
    """Reject the files of `source` that `config.encoding` would misdecode without an error."""
    if not is_utf_8(config.encoding):
        report_encoding_errors(source, config)


def report_encoding_errors(source: Source, config: DataConfig) -> None:
    """Raise one error that names every file of `source` that is not in `config.encoding`."""
    problems, error_hints = [], []
    for files in source.file_groups.values():
        for path in files.digests:
            try:
                deque(decode_file(path, config), maxlen=0)
            except EncodingError as error:
                problems.append(error.args[0])
                error_hints.append(error.args[1])
    if problems:
        raise EncodingError("\n".join(problems), ".\n".join(dict.fromkeys(error_hints))) from None


def _match_corpus_name(source: str) -> str | None:
    """Match `source` to a corpus name: exactly, or case-insensitively if no such path exists."""
    name = source.lower()
    return name if name in _CORPUS_NAMES and (source == name or not Path(source).exists()) else None


def _parse_source_path(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(
            f"data.source: no such file or directory: {source}. Set it to the path of your text "
            f"or to a named corpus ({', '.join(_CORPUS_NAMES)})"
        )
    if not (path.is_file() or path.is_dir()):
        raise InputError(
            f"data.source must be a regular file or a directory, got {source}, which can be read "
            "only once. Save its contents to a file first"
        )
    return path


def _prepare_named_corpus(name: str) -> Path:
    """Return the directory of the corpus `name`, generating or downloading it if necessary."""
    if name == _PYTHON_DOCS:
        return _prepare_python_docs()
    data_root = os.environ.get("LMTRAIN_DATA")
    if data_root and Path(data_root, name).expanduser().is_dir():
        return Path(data_root, name).expanduser()
    directory = get_cache_directory() / "corpora" / name
    split_paths = {split: directory / f"{split}.txt" for split in SPLITS}
    if not all(path.is_file() for path in split_paths.values()):
        if data_root:
            log_message(f"LMTRAIN_DATA ({data_root}) has no subdirectory {name}.")
        download_corpus(name, split_paths)
    return directory


def _prepare_python_docs() -> Path:
    texts = build_python_docs_splits()
    directory = get_cache_directory() / "corpora" / f"{_PYTHON_DOCS}-{compute_digest(texts)[:16]}"
    for split, text in texts.items():
        path = directory / f"{split}.txt"
        if not path.exists() or path.read_bytes() != text.encode():
            write_text_atomic(path, text)
    return directory


def _warn_on_checksum_mismatch(name: str, source: Source) -> None:
    expected_digests = NAMED_CORPORA[name].file_sha256 if name in NAMED_CORPORA else {}
    for split, files in source.file_groups.items():
        if split in expected_digests and list(files.digests.values()) != [expected_digests[split]]:
            log_message(f"Warning: {files.path} differs from the published {name} file.")


def _find_split_path(directory: Path, split: str) -> Path | None:
    """Find the entry for `split`: a plain file, else a .raw or .gz file, else a subdirectory."""
    candidates = [path for path in _list_entries(directory) if _parse_split_name(path) == split]
    files = [path for path in candidates if path.is_file()]
    plain_files = [path for path in files if path.suffix.lower() not in (".gz", ".raw")]
    directories = [path for path in candidates if path.is_dir() and not _is_lmtrain_output(path)]
    matches = plain_files or files or directories
    if len(matches) > 1:
        names = ", ".join(path.name for path in matches)
        raise InputError(f"data.source: {directory} has multiple {split} files ({names}). Keep one")
    return matches[0] if matches else None


def _parse_split_name(path: Path) -> str | None:
    """Parse the split from a name like train, ptb.train.txt or wiki.train.tokens.gz."""
    stem = _normalize_name(path).removesuffix(".txt").removesuffix(".tokens").removesuffix(".raw")
    return _SPLIT_BY_ALIAS.get(stem.rpartition(".")[2])


def _normalize_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _validate_no_split_names(files: FileGroup) -> None:
    """Reject `files` named like different splits: concatenating them would train on test text."""
    relative_paths = [path.relative_to(files.path) for path in files.digests]
    path_by_split = {
        _SPLIT_BY_ALIAS[word]: path
        for path in relative_paths
        for word in re.split(r"[\W_\d]+", str(path).lower())
        if word in _SPLIT_BY_ALIAS
    }
    if "train" in path_by_split and len(set(path_by_split.values())) > 1:
        raise InputError(
            f"data.source: {files.path} contains {' and '.join(map(str, path_by_split.values()))}, "
            "which are named like separate splits. Set data.source to their parent directory and "
            "name them train.txt, valid.txt and test.txt. If they are all one text, rename them"
        )


def _collect_files(
    root: Path, held_out_paths: list[Path], encoding: str, skipped_paths: dict[str, list[Path]]
) -> FileGroup:
    """Collect the text files at `root`, adding binary and duplicate files to `skipped_paths`."""
    if root.is_file():
        return FileGroup(root, {root: compute_file_digest(root)})
    path_by_digest: dict[str, Path] = {}
    for path in list(_walk_files(root, set())):
        if any(map(path.is_relative_to, held_out_paths)) or not path.stat().st_size:
            continue
        if _is_binary(path, encoding):
            skipped_paths.setdefault("binary content", []).append(path)
        elif (
            _has_uncompressed_copy(path)
            or path_by_digest.setdefault(compute_file_digest(path), path) != path
        ):
            skipped_paths.setdefault("duplicate content would leak across splits", []).append(path)
    if not path_by_digest:
        expected = "train file, such as train.txt" if held_out_paths else "text files"
        raise InputError(
            f"data.source: {root} has no {expected}. Add your text there or use another path"
        )
    return FileGroup(root, {path: digest for digest, path in path_by_digest.items()})


def _is_binary(path: Path, encoding: str) -> bool:
    # A binary .txt file must raise an error when it is read, instead of being skipped.
    if _normalize_name(path).endswith(".txt"):
        return False
    try:
        next(read_text(path, encoding, error_hint=ENCODING_ERROR_HINT, rejects_utf_8=False))
    except EncodingError as error:  # any other is reported with those of the other files
        return isinstance(error, BinaryFileError)
    return False


def _has_uncompressed_copy(path: Path) -> bool:
    if not (is_gzipped(path) and path.with_suffix("").is_file()):
        return False
    with gzip.open(path) as file, suppress(OSError, EOFError, zlib.error):
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return digest == compute_file_digest(path.with_suffix(""))
    return False


def _walk_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in visited:  # symbolic links may form a cycle
        visited.add(path.resolve())
        for child in _list_user_entries(path):
            yield from _walk_files(child, visited)
    elif not path.exists():
        raise InputError(
            f"data.source contains a broken symbolic link: {path}. Fix its target or delete it"
        )


def _list_entries(directory: Path) -> list[Path]:
    """List the non-hidden entries of `directory`, in an order independent of OS and locale."""

    def get_sort_key(path: Path) -> str:
        return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="surrogateescape"))

    return sorted((p for p in directory.iterdir() if not p.name.startswith(".")), key=get_sort_key)


def _list_user_entries(directory: Path) -> list[Path]:
    return [path for path in _list_entries(directory) if not _is_lmtrain_output(path)]


def _is_lmtrain_output(path: Path) -> bool:
    """Return whether `path` is run output or the cache, which would alter the source if read."""
    if any(map(path.match, _RUN_OUTPUT_NAMES)) and _is_run_directory(path.parent):
        return True
    return path.is_dir() and (
        _is_run_directory(path) or path.resolve() == get_cache_directory().resolve()
    )


def _is_run_directory(directory: Path) -> bool:
    marker_paths = (directory / ".lock", directory / "train.log")
    return (directory / "config.yaml").exists() and any(path.exists() for path in marker_paths)
