"""`elaunch report`, from outside."""

import os
import shutil

import pytest
from journals import Page, Run

from elaunch.cli import report
from elaunch.journal import jsonl
from elaunch.protocol.errors import UsageError
from harness import ROOT, elaunch, workload


@pytest.mark.slow
def test_a_real_run_has_a_page_while_it_runs_and_from_its_storage(launcher):
    folder, store = launcher.folder, f"file://{launcher.folder}/store"
    words = ["--nproc-per-node=2", f"checkpoint.url={store}", workload("counter_job"), 30]
    running = launcher.start(*words, RANK_FAULTS="kill 1 10,wait 0 20 1")
    running.until(lambda: len(running.notes("rank_fault")) == 2)
    assert elaunch("report", "run", cwd=folder).stdout == "run/report.html\n"
    live = Page((folder / "run/report.html").read_text())
    assert "still running" in live.text("timeline")
    assert "was killed by SIGKILL" in live.text("fix")

    (folder / "notes/go").touch()
    share = running.finish().status()["goodput"]["share"]
    shutil.rmtree(folder / "run")
    assert elaunch("report", store, cwd=folder).stdout == "report.html\n"
    page = Page((folder / "report.html").read_text())
    assert page.texts("verdict")[0].startswith("Finished 1 incident cost")
    shown = page.texts("figures")[0].partition("Goodput ")[2].partition("%")[0]
    assert float(shown) == pytest.approx(100 * share, abs=0.06)
    assert page.all("line train", "metrics")
    assert "Culprit rank 1 on" in page.text("attempt-0")


def test_a_run_of_the_first_format_has_a_page(tmp_path):
    report.main([str(ROOT / "tests/stored/run-v1"), "--output", str(tmp_path / "page.html")])
    page = Page((tmp_path / "page.html").read_text())
    assert "rank 1 on localhost was killed by SIGKILL" in page.text("fix")
    assert "2 checkpoints" in page.text("checkpoints")


def test_a_journal_cut_off_anywhere_has_a_page(tmp_path):
    run = Run(tmp_path)
    run.train(0, 5)
    run.fail()
    run.train(3, 8)
    run.write()
    paths = [jsonl.path_of(tmp_path, 1, part) for part in ("events", "history")]
    wholes = {path: path.read_bytes() for path in paths}
    for tenths in range(10):
        for path, whole in wholes.items():
            path.write_bytes(whole[: len(whole) * tenths // 10])
        report.main([str(tmp_path)])
        assert Page((tmp_path / "report.html").read_text()).texts("verdict")[0].startswith("Dead")


@pytest.mark.parametrize(
    "output", ["missing/page.html", "run", "run/journal/00000001.events.jsonl/x"]
)
def test_a_place_that_cannot_be_written_is_refused(tmp_path, output):
    folder = Run(tmp_path / "run").write()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=r"cannot write .*--output FILE"):
        report.main([str(folder), "--output", str(tmp_path / output)])
    assert sorted(tmp_path.rglob("*")) == before


def test_a_reader_of_the_page_before_is_not_disturbed(tmp_path):
    page = Run(tmp_path).write() / "report.html"
    page.write_text("before")
    with page.open() as reader:
        report.main([str(tmp_path)])
        assert reader.read() == "before"
    assert page.read_text().startswith("<!doctype html>")
    assert sorted(os.listdir(tmp_path)) == ["journal", "report.html"]


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    done = elaunch("report", ".", cwd=tmp_path)
    assert (done.returncode, done.stderr[:28]) == (2, "elaunch: there is no run in ")
    assert os.listdir(tmp_path) == []
