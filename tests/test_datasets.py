"""Test downloads of named corpora against a loopback server."""

import hashlib
import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from lmtrain.data.datasets import NAMED_CORPORA, SPLITS, Archive, NamedCorpus

SPLIT_CONTENTS = {"train": b"a b c\n", "valid": b"a b\n", "test": b"c\n"}
PREPARE_COMMAND = "prepare --config wt2.yaml data.source=ptb"


class CorpusRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        if self.server.error_statuses:
            self.send_error(self.server.error_statuses.pop())
            return
        if self.path not in self.server.files:
            self.send_error(404)
            return
        body = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:2] if self.path in self.server.truncated_paths else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serve mock split files and a mock archive, registered as the corpus ptb."""
    zip_buffer = io.BytesIO()
    with zipfile.ZipFile(zip_buffer, "w") as archive:
        for split, text in SPLIT_CONTENTS.items():
            archive.writestr(f"toy/wiki.{split}.tokens", text)
    with HTTPServer(("127.0.0.1", 0), CorpusRequestHandler) as server:
        server.requests, server.error_statuses, server.truncated_paths = [], [], set()
        server.files = {f"/{split}": text for split, text in SPLIT_CONTENTS.items()}
        server.files["/zip"] = zip_buffer.getvalue()
        sha256 = {path[1:]: hashlib.sha256(body).hexdigest() for path, body in server.files.items()}
        url = f"http://127.0.0.1:{server.server_port}"
        archive = Archive(f"{url}/zip", sha256.pop("zip"), "toy/wiki.{split}.tokens")
        monkeypatch.setitem(NAMED_CORPORA, "ptb", NamedCorpus(url + "/{split}", sha256, archive))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def read_cached_splits():
    return {path.stem: path.read_bytes() for path in Path("cache/corpora/ptb").iterdir()}


def test_download_runs_once_with_lmtrain_user_agent(server, run_cli):
    run_cli(PREPARE_COMMAND)
    run_cli(PREPARE_COMMAND)
    assert read_cached_splits() == SPLIT_CONTENTS
    assert [path for path, _ in server.requests] == ["/train", "/valid", "/test"]
    assert all(user_agent.startswith("lmtrain/") for _, user_agent in server.requests)


def test_download_on_terminal_shows_progress_bar(server, run_cli, monkeypatch):
    monkeypatch.setattr("lmtrain.data.datasets.is_terminal_output", lambda: True)
    assert "100%" in run_cli(PREPARE_COMMAND).err


@pytest.mark.parametrize("failure", ["missing", "error page", "truncated"])
def test_download_after_file_failure_falls_back_to_archive(server, run_cli, failure):
    if failure == "missing":
        del server.files["/valid"]
    elif failure == "error page":
        server.files["/valid"] = b"<html>Sign in</html>"
    else:
        server.truncated_paths.add("/valid")
    run_cli(PREPARE_COMMAND)
    assert read_cached_splits() == SPLIT_CONTENTS
    assert [path for path, _ in server.requests] == ["/train", *["/valid"] * 3, "/zip"]


def test_download_retries_after_transient_errors(server, run_cli):
    server.error_statuses = [503, 502]
    run_cli(PREPARE_COMMAND)
    assert read_cached_splits() == SPLIT_CONTENTS
    assert [path for path, _ in server.requests] == [*["/train"] * 3, "/valid", "/test"]


@pytest.mark.skipif(os.name != "posix", reason="requires a umask")
@pytest.mark.parametrize("uses_archive", [False, True])
def test_downloaded_file_mode_follows_umask(server, run_cli, uses_archive):
    if uses_archive:
        del server.files["/train"]
    previous_umask = os.umask(0o002)
    try:
        run_cli(PREPARE_COMMAND)
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in Path("cache/corpora/ptb").iterdir()} == {0o664}


def test_failed_download_reports_each_error_and_caches_nothing(server, run_cli):
    server.files = {"/zip": b"<html>"}
    stderr = run_cli(PREPARE_COMMAND, expected_status=2).err
    assert "HTTP 404" in stderr
    assert "checksum mismatch" in stderr
    assert read_cached_splits() == {}


def test_offline_error_gives_working_manual_download_instructions(server, run_cli):
    server.shutdown()
    server.server_close()
    directory = Path("cache/corpora/ptb").resolve()
    stderr = run_cli(PREPARE_COMMAND, expected_status=2).err
    assert f"train.txt, valid.txt, test.txt in {directory}" in stderr
    for split in SPLITS:
        (directory / f"{split}.txt").write_bytes(SPLIT_CONTENTS[split])
    assert run_cli(PREPARE_COMMAND).err == ""


def test_local_copy_skips_download_and_warns_on_checksum_mismatch(server, run_cli):
    Path("named/ptb").mkdir()
    for split, text in (SPLIT_CONTENTS | {"test": b"a\n"}).items():
        Path(f"named/ptb/ptb.{split}.txt").write_bytes(text)
    (warning,) = run_cli(PREPARE_COMMAND).err.splitlines()
    assert "ptb.test.txt differs from the published" in warning
    assert server.requests == []
