"""Downloading from a local server that misbehaves, into a cache that is shared."""

import hashlib
import io
import random
import signal
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from elaunch import UsageError
from elaunch.recipes.common.cache import make_once
from elaunch.recipes.librispeech.catalog import Archive
from elaunch.recipes.librispeech.download import fetch

AUDIO = random.Random(0).randbytes(50_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        if self.path != "/31/train-x.tar.gz":
            self.send_error(404)
            return
        asked = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        mirror.asked_from.append(asked)
        start = asked if mirror.resumes else 0
        body = mirror.content[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: mirror.cut_after.pop(0)] if mirror.cut_after else body)

    def log_message(self, *arguments):
        """Keep requests out of the tests' output."""


class Mirror(HTTPServer):
    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.content = content
        self.archive = Archive(31, "train-x", len(content), hashlib.md5(content).hexdigest())
        self.resumes = True
        self.cut_after = []  # how many bytes each of the next responses gets to send
        self.asked_from = []


def packed():
    """One wanted file, among members that must not be unpacked."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        files = {
            "LibriSpeech/README.TXT": b"hello",
            "LibriSpeech/train-x/1/2/1-2-0000.flac": AUDIO,
            "LibriSpeech/train-x/../escaped": b"outside",
        }
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
        link = tarfile.TarInfo("LibriSpeech/train-x/link")
        link.type, link.linkname = tarfile.SYMTYPE, ".."
        tar.addfile(link)
    return content.getvalue()


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Mirror(packed()) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def fetched_audio(mirror, cache):
    return (fetch(mirror.archive, mirror.url, cache) / "1/2/1-2-0000.flac").read_bytes()


def test_a_download_reports_progress_and_keeps_only_the_splits_files(mirror, tmp_path, capsys):
    assert fetched_audio(mirror, tmp_path) == AUDIO
    assert "(100%)" in capsys.readouterr().out
    kept = {path.name for path in tmp_path.rglob("*") if path.is_file() or path.is_symlink()}
    assert kept == {"1-2-0000.flac", ".train-x.lock"}


def test_ranks_that_ask_together_download_once(mirror, tmp_path):
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(lambda _: fetched_audio(mirror, tmp_path), range(4))) == [AUDIO] * 4
    assert mirror.asked_from == [0]


def test_an_interrupted_transfer_continues_where_it_stopped(mirror, tmp_path):
    mirror.cut_after = [1000] * 4
    assert fetched_audio(mirror, tmp_path) == AUDIO
    assert mirror.asked_from == [0, 1000, 2000, 3000, 4000]


def test_the_next_run_continues_a_download_that_was_given_up(mirror, tmp_path):
    mirror.cut_after = [1000, 0, 0, 0]
    with pytest.raises(UsageError, match=r"cannot download .*train-x\.tar\.gz"):
        fetched_audio(mirror, tmp_path)
    mirror.asked_from.clear()
    assert fetched_audio(mirror, tmp_path) == AUDIO
    assert mirror.asked_from == [1000]


def test_a_server_that_cannot_resume_is_read_from_the_start(mirror, tmp_path):
    mirror.resumes, mirror.cut_after = False, [1000]
    assert fetched_audio(mirror, tmp_path) == AUDIO


def test_a_bad_checksum_is_refused_and_the_next_run_starts_afresh(mirror, tmp_path):
    good, mirror.content = mirror.content, mirror.content[::-1]
    with pytest.raises(UsageError, match=f"checksum .*, not {mirror.archive.md5}"):
        fetched_audio(mirror, tmp_path)
    mirror.content = good
    assert fetched_audio(mirror, tmp_path) == AUDIO


def test_a_file_that_the_server_lacks_is_named(mirror, tmp_path):
    with pytest.raises(UsageError, match=r"31/train-y\.tar\.gz: HTTP Error 404"):
        fetch(replace(mirror.archive, split="train-y"), mirror.url, tmp_path)


KILLED_WHILE_FILLING = """
import pathlib, signal, sys
from elaunch.recipes.common.cache import make_once

def fill(draft):
    (draft / "half").touch()
    signal.raise_signal(signal.SIGKILL)

make_once(pathlib.Path(sys.argv[1]), fill)
"""


def test_a_kill_while_filling_the_cache_leaves_nothing_half_made(tmp_path):
    folder = tmp_path / "made"
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_FILLING, folder], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not folder.exists()
    make_once(folder, lambda draft: (draft / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]
