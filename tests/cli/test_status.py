"""`elaunch status` and the journal under it."""

import json
import os

import pytest

from elaunch import entries, journal, run_folder
from harness import elaunch


@pytest.fixture
def run(tmp_path):
    writer = journal.Writer(tmp_path)
    for entry in (
        entries.Launched("id", "demo", "a", 1, 1, {}, "s3://key:secret@bucket/run", 0),
        entries.AttemptStarted(0, 2, "the launch"),
        entries.Stored(0, 50, 0.1, 1000),
        entries.Incident(0, "crash", [1], 57, "rank 1 raised \x1b[2Joops", "evidence"),
        entries.AttemptStarted(1, 2, "a crash"),
        entries.RanksStarted(1, "a", {0: 4242, 1: 4243}),
        entries.Notice("the disk is slow", warning=True),
        entries.Progress(
            1, 120, 500, {"loss": float("nan")}, [entries.RankGroup([0, 1], 120, "eval")]
        ),
    ):
        writer.append(journal.line_of(entry))
    writer.close()
    return tmp_path


def status_of(folder):
    done = elaunch("status", folder, "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_run_is_running_just_while_its_launcher_holds_the_folder(run):
    lock = run_folder.lock(run)
    assert run_folder.lock(run) is None
    status = status_of(run)
    os.close(lock)
    assert [status[key] for key in ("state", "step", "world_size", "attempt")] == [
        "running",
        120,
        2,
        1,
    ]
    assert status["ranks"][1] == {"rank": 1, "pid": 4243, "host": "a", "step": 120, "phase": "eval"}
    assert [(each["kind"], each["ranks"], each["step"]) for each in status["incidents"]] == [
        ("crash", [1], 57)
    ]
    assert (status["good_step"], status["metrics"]) == (50, {"loss": None})
    assert [each["text"] for each in status["warnings"]] == ["the disk is slow"]
    assert status_of(run)["state"] == "dead"


def test_the_text_shows_no_secret_and_no_terminal_escape(run):
    text = elaunch("status", run, cwd=run).stdout
    assert "demo: dead, step 120/500" in text
    assert r"✗ attempt 0, step 57: rank 1 raised \x1b[2Joops" in text
    assert not any("secret" in file.read_text() for file in run.glob("journal/*"))


def test_a_journal_cut_off_mid_line_opens(run):
    before = status_of(run)
    for file in run.glob("journal/*"):
        file.write_bytes(file.read_bytes() + b'{"time": 1, "entry": {"ty\xff')
    assert status_of(run) == before


def test_a_newer_journal_asks_for_an_upgrade(run):
    (run / "journal/00000002.events.jsonl").write_text('{"format":"elaunch-journal","version":2}\n')
    assert "upgrade elaunch" in elaunch("status", run, cwd=run).stderr
