"""Test atomic writes, with mocks of Windows and macOS, and the check of an explicit encoding."""

import errno
import os
import stat
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from lmtrain.errors import InputError
from lmtrain.utils.files import read_text, write_text_atomic

REQUIRES_POSIX = pytest.mark.skipif(os.name != "posix", reason="requires POSIX file semantics")


def mock_file_in_use(monkeypatch, failure_count, winerror=5):
    """Make the first `failure_count` renames fail. Return a file's path and the mock of `sleep`."""
    path, sleep, replace_path = Path("directory/file"), Mock(), Path.replace
    write_text_atomic(path, "old")
    error = PermissionError(errno.EACCES, "Access is denied")
    error.winerror = winerror

    def replace_unless_in_use(source, destination):
        if sleep.call_count < failure_count:
            raise error
        return replace_path(source, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_in_use)
    monkeypatch.setattr("lmtrain.utils.files.time", SimpleNamespace(sleep=sleep))
    return path, sleep


@pytest.mark.parametrize("winerror", [5, 32])
def test_write_on_windows_retries_until_reader_closes_file(monkeypatch, winerror):
    path, sleep = mock_file_in_use(monkeypatch, 3, winerror)
    write_text_atomic(path, "new")
    assert (path.read_text(), sleep.call_count) == ("new", 3)


def test_write_on_windows_to_open_file_fails_unless_content_is_equal(monkeypatch):
    path, sleep = mock_file_in_use(monkeypatch, 10**6)
    write_text_atomic(path, "old")
    sleep.assert_not_called()
    with pytest.raises(InputError, match=r"cannot replace .*file: .* open in another program"):
        write_text_atomic(path, "new")
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_write_with_posix_permission_error_is_not_retried(monkeypatch):
    path, sleep = mock_file_in_use(monkeypatch, 1, winerror=None)
    with pytest.raises(PermissionError):
        write_text_atomic(path, "new")
    sleep.assert_not_called()


def test_write_on_windows_skips_directory_sync(monkeypatch):
    open_descriptor = Mock(side_effect=PermissionError(errno.EACCES, "Permission denied"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_descriptor)
        write_text_atomic(Path("file"), "new")
    open_descriptor.assert_called_once()
    assert Path("file").read_text() == "new"


@REQUIRES_POSIX
@pytest.mark.parametrize(
    ("platform", "is_supported", "expected"),
    [("darwin", True, "F_FULLFSYNC"), ("darwin", False, "fsync"), ("linux", True, "fsync")],
)
def test_write_syncs_file_then_directory(monkeypatch, platform, is_supported, expected):
    calls = []

    def record_sync(descriptor, command="fsync"):
        if command == "F_FULLFSYNC" and not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        calls.append((command, stat.S_ISDIR(os.fstat(descriptor).st_mode), Path("file").exists()))

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(os, "fsync", record_sync)
        patch.setitem(sys.modules, "fcntl", Mock(fcntl=record_sync, F_FULLFSYNC="F_FULLFSYNC"))
        write_text_atomic(Path("file"), "new")
    assert calls == [(expected, False, False), (expected, True, True)]


@REQUIRES_POSIX
@pytest.mark.usefixtures("tiny_corpus", "plotting_disabled")
def test_run_and_cache_files_get_their_mode_from_umask(run_cli):
    previous_umask = os.umask(0o007)
    try:
        run_cli("train --config tiny.yaml --work-dir run train.max_step=1")
    finally:
        os.umask(previous_umask)
    paths = [*Path("run").rglob("*"), *Path("cache").rglob("*")]
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths}
    assert modes == {(False, 0o660), (True, 0o770)}


def decode_content(content, encoding):
    Path("file").write_bytes(content)
    return "".join(read_text(Path("file"), encoding, error_hint=""))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café", "cp1252"),
        ("café", "cp1251"),
        ("café", "gb18030"),
        ("£5", "latin-1"),
        ("it\u2019s", "latin-1"),
        ("да", "cp1251"),
        ("ελληνικά", "cp1252"),
        ("你好", "gb18030"),
        ("猫", "cp932"),
        ("ελληνικά", "utf-16-le"),
        ("a" * 65_535 + "é", "cp1252"),
        ("ascii\n" * 20_000 + "café", "cp1252"),
    ],
    ids=lambda value: value[-9:],
)
def test_read_utf_8_with_other_encoding_raises(text, encoding):
    with pytest.raises(InputError, match=f"UTF-8 text, which data.encoding={encoding} would"):
        decode_content(text.encode(), encoding)
    assert decode_content(text.encode("utf-8-sig"), encoding) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ascii", "cp1252"),
        ("JOSÉ\u2019S", "cp1252"),
        ("Fuß…", "cp1252"),
        ("Ні", "cp1251"),
        ("小说", "gbk"),
        ("小说 模式", "gb18030"),
        ("책", "euc-kr"),
        ("郥亁", "utf-16-le"),
        ("слово\n", "utf-16-be"),
    ],
)
def test_read_text_that_is_valid_utf_8_by_chance_succeeds(text, encoding):
    content = text.encode(encoding)
    assert content.decode(errors="ignore").encode() == content
    assert decode_content(content, encoding) == text


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030", "utf-16-le", "utf-32", "utf-32-be"])
def test_read_text_that_is_only_partly_valid_utf_8_succeeds(encoding):
    text = "cafÃ© café\n" * 20_000
    assert decode_content(text.encode(encoding), encoding) == text
