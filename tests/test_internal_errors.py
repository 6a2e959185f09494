"""Reporting the errors of elaunch's own processes, including running out of descriptors."""

import errno
import fcntl
import os
import resource
import socket
import threading

import pytest

from elaunch.system import internal_errors
from elaunch.system.channel import Channel, readable


@pytest.fixture
def file_limit():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda soft: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, before[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_descriptor_above_selects_limit_is_waited_for(file_limit):
    file_limit(2048)
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.socket(fileno=fcntl.fcntl(ours, fcntl.F_DUPFD, 1500)) as high:
        assert readable([high], 0) == []
        theirs.send(b".")
        assert readable([theirs, high], 0) == [high]


def test_descriptors_that_were_dropped_are_an_error_that_names_the_limit(file_limit):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(theirs, int).send(1, [theirs.fileno()])
        receiver = Channel(ours, int)
        os.close(lowest_free := os.dup(ours.fileno()))
        file_limit(lowest_free)
        with pytest.raises(OSError, match=os.strerror(errno.EMFILE)) as raised:
            receiver.receive()
    file_limit(1000)
    assert "the limit is 1000 open files" in internal_errors.describe_error(raised.value)


def test_a_threads_exception_is_reported(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    warnings = []
    internal_errors.report_failed_threads("the agent", warnings.append)
    thread = threading.Thread(target=lambda: os.no_such_call(), name="monitor")
    thread.start()
    thread.join()
    assert warnings[0].startswith("thread monitor of the agent failed: AttributeError: module 'os'")
    assert "test_internal_errors.py" in warnings[0]


def test_only_fatal_lines_are_taken_from_rays_logs(tmp_path):
    logs = tmp_path / "ray/session_latest/logs"
    logs.mkdir(parents=True)
    fatal = "[2026-01-02 03:04:05,678 C 12 12] (raylet) main.cc:1: Too many open files"
    (logs / "raylet.out").write_text(f"[2026-01-02 03:04:05,677 I 12 12] (raylet) fine\n{fatal}\n")
    (logs / "raylet.err").write_text(f"{fatal}\n*** StackTrace Information ***\n")
    assert internal_errors.ray_errors(str(tmp_path)) == [f"Ray's raylet.out: {fatal}"]
