"""Real runs, with all monitoring on."""

import contextlib
import json
import os
import re
import socket

import psutil
import pytest
from receivers import SECRET, get, python_reader, receiver, scrape

from elaunch.monitoring.tensorboard import TAGS_FILE
from harness import elaunch, workload

SCRIPT = workload("monitored_job")


def port_of(run):
    return int(run.until(lambda: re.search(r"serving http://127.0.0.1:(\d+)/", run.output))[1])


def test_a_busy_port_is_refused_before_anything_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        done = elaunch("run.dir=run", f"monitor.listen={port}", SCRIPT, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"cannot listen on 127.0.0.1:{port}: address already in use" in done.stderr
    assert os.listdir(tmp_path / "run") == ["launcher.lock"]


@pytest.mark.slow
def test_a_run_is_seen_through_a_crash_and_a_new_launch_whose_receivers_hang(launcher):
    with receiver(200, 200, None) as hook:
        words = ["monitor.listen=0", "monitor.tensorboard=true", f"monitor.webhook={hook.url}"]
        words += ["checkpoint.every=5", "snapshot.memory=0", SCRIPT]
        env = {"RANK_FAULTS": "tell 0 9, wait 0 12, raise 0 16", "HOOK": hook.url}

        run = launcher.start(*words, STEPS=14, **env)
        port = port_of(run)
        run.until(lambda: scrape(port)["step"] == 12 and ("metric", "attempt") in scrape(port))
        found = scrape(port)
        keys = ("attempt", "good_step", ("incidents_total", "crash"), ("metric", "attempt"))
        assert [found[key] for key in keys] == [1, 10, 1, 1]
        assert get(port, "/health")[0] == 200
        sockets = psutil.net_connections("tcp")
        (ours,) = [it for it in sockets if it.laddr.port == port and it.status == "LISTEN"]
        name = os.readlink(f"/proc/{run.process.pid}/fd/{ours.fd}")
        assert len(family := run.look_around()) > 3
        assert [it for it in family if name in open_files(it.pid)] == []
        (launcher.folder / "notes/go").touch()
        run.finish()
        crash, end = hook.posts
        assert crash["incident"]["summary"].endswith("cannot reach ***")
        assert [end["end"][key] for key in ("state", "step", "incidents")] == ["finished", 14, 1]

        (board,) = (launcher.folder / "run/tensorboard").iterdir()
        with python_reader(board) as read:
            points = read()["attempt"]
        assert all(attempt == (step > 5) for step, attempt in points)
        assert (points[-1], read()["kept"]) == ((14, 1), [(3, 1)])
        assert "undone" not in read()
        assert "undone" in (board / TAGS_FILE).read_text()

        (board / TAGS_FILE).unlink()
        os.mkfifo(board / TAGS_FILE)  # reading it waits for good
        (launcher.folder / "notes/go").unlink()
        env["RANK_FAULTS"] += ", wait 0 17"
        run = launcher.start(*words, STEPS=20, **env)
        with socket.create_connection(("127.0.0.1", port := port_of(run))):
            run.until(lambda: len(hook.posts) > 2 and scrape(port)["step"] == 17)
            assert scrape(port)["incidents_total", "crash"] == 2
            (launcher.folder / "notes/go").touch()
            status = run.finish().status()
    assert (status["state"], status["step"]) == ("finished", 20)
    assert sorted(it["text"].split()[0] for it in status["warnings"]) == ["TensorBoard's", "the"]
    assert all("does not answer" in it["text"] for it in status["warnings"])
    written = [it for it in (launcher.folder / "run").rglob("*") if it.is_file()]
    leaks = [it.name for it in written if SECRET.encode() in it.read_bytes()]
    assert leaks == ["rank-0.log"]  # what the script itself printed
    assert SECRET not in json.dumps(hook.posts)


def open_files(pid):
    names = []
    with contextlib.suppress(OSError):  # processes and descriptors come and go
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                names.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return names
