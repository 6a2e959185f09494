"""Ctrl-C, SIGTERM, and the ranks' own requests to save or stop."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import elaunch
from harness import ELAUNCH, environment, notes, run_ranks, wait_for, workload


def steps_of(run, rank):
    return [note["step"] for note in run.notes("step") if note["rank"] == rank]


def stored_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("step-*/manifest.json"))


@pytest.mark.core
def test_ctrl_c_and_then_sigterm_to_every_process_lose_no_step(launcher):
    words = ("workers.per_node=2", "checkpoint.every=100000", workload("counter_job"), 0)
    first = launcher.start(*words)
    first.until(lambda: len(steps_of(first, 1)) > 5)
    first.process.send_signal(signal.SIGINT)
    status = first.finish(130).status()
    assert (status["state"], status["incidents"]) == ("interrupted", [])
    assert steps_of(first, 0) == steps_of(first, 1) == list(range(status["good_step"]))

    second = launcher.start("restart.max=0", *words)
    second.until(lambda: len(steps_of(second, 1)) > status["step"] + 5)
    second.signal_all(signal.SIGTERM)
    status = second.finish(75).status()
    assert (status["state"], status["incidents"][0]["kind"]) == ("preempted", "preempted")
    assert steps_of(second, 0) == steps_of(second, 1) == list(range(status["good_step"]))
    assert elaunch.load(second.folder / "run/checkpoints")["count"][0] == status["step"]
    assert not second.notes("end")


@pytest.mark.slow
def test_a_loaders_workers_outlive_a_signal_to_every_process(launcher):
    run = launcher.start("workers.per_node=2", "snapshot.memory=0", workload("torch_job"), 0)
    run.until(lambda: len(steps_of(run, 1)) > 5)
    assert list(run.for_each(lambda each: each.name()).values()).count("pt_data_worker") == 2
    run.signal_all(signal.SIGTERM)
    assert steps_of(run.finish(75), 0) == list(range(run.status()["good_step"]))
    assert "Traceback" not in run.output


def test_sigterm_again_and_again_still_gives_75(launcher):
    run = launcher.start(workload("plain"), RANK_FAULTS="hang 0 start")
    run.until(lambda: run.notes("rank_fault"))
    while run.process.poll() is None:
        run.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.process.wait(0.002)
    run.finish(75)


def test_a_second_ctrl_c_stops_at_once(launcher):
    run = launcher.start(workload("counter_job"), 0, RANK_FAULTS="hang 0 3")
    run.until(lambda: run.notes("rank_fault"))
    run.process.send_signal(signal.SIGINT)
    run.until(lambda: "Ctrl-C again" in run.output)
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).status()["state"] == "interrupted"
    assert not run.alive()


def test_a_script_with_no_loop_is_passed_the_signal(launcher):
    (launcher.folder / "tidy.py").write_text(
        "import signal, sys\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('tidied up')))\n"
        "print('ready')\nsignal.pause()\n"
    )
    run = launcher.start("tidy.py")
    run.until(lambda: "ready" in run.output)
    run.process.terminate()
    assert "tidied up" in run.finish(75).output


def test_a_reader_that_has_stopped_does_not_hold_up_a_preemption(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import signal\nprint('x' * (4 << 20))\nopen('ready', 'w')\nsignal.pause()\n"
    )
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([ELAUNCH, "chatty.py"], **options) as process:
        try:
            wait_for((tmp_path / "ready").exists)
            process.terminate()
            assert process.wait(60) == 75
        finally:
            process.kill()


@pytest.mark.slow
def test_one_rank_saves_and_stops_all_and_the_run_stays_finished(launcher):
    words = ("workers.per_node=2", "checkpoint.every=100000", workload("counter_job"), 0)
    run = launcher.start(*words, RANK_FAULTS="save 1 3, stop 1 40").finish()
    saved, stopped = stored_steps(run.folder / "run/checkpoints")
    assert 3 < saved < stopped
    assert [end["step"] for end in run.notes("end")] == [stopped] * 2

    assert f"already finished at step {stopped}" in launcher.start(*words).finish().output
    assert steps_of(run, 0) == list(range(stopped))


def test_a_loop_that_seldom_commits_still_keeps_its_checkpoint_interval(launcher):
    run = launcher.start("checkpoint.every=10", workload("counter_job"), 26, COMMIT_EVERY=5)
    assert stored_steps(run.finish().folder / "run/checkpoints") == [11, 21, 26]


@pytest.mark.slow
def test_ranks_agree_on_a_step_with_no_launcher(tmp_path):
    options = {"RANK_FAULTS": "save 1 3, stop 1 40", "ELAUNCH_CHECKPOINT_URL": "stored"}
    run_ranks(tmp_path, 2, workload("counter_job"), 0, **options)
    saved, stopped = stored_steps(tmp_path / "stored")
    assert 3 < saved < stopped
    assert [end["step"] for end in notes(tmp_path, "end")] == [stopped] * 2


@pytest.mark.slow
def test_a_job_under_torchrun_stores_where_it_is_told(launcher):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = launcher.run(
        [*torchrun, workload("jax_job"), 3], ELAUNCH_CHECKPOINT_URL="stored"
    ).finish()
    assert "checkpoints go to stored" in run.output
    assert stored_steps(run.folder / "stored") == [3]


def test_a_terminal_gets_a_bar_and_its_own_ctrl_c_saves(tmp_path):
    ours, theirs = pty.openpty()
    words = ("checkpoint.every=1s", workload("counter_job"), "100000")
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen(
        ["setsid", "--ctty", ELAUNCH, *words],
        cwd=tmp_path,
        env=environment(tmp_path, TERM="xterm"),
        **terminal,
    )
    os.close(theirs)
    try:
        screen = b""
        bar = r"░+ step \d+/100000  loss \S+  \S+ steps/s  .* left  last good [1-9]"
        while not re.search(bar, screen.decode(errors="replace")):
            screen += os.read(ours, 4096)
        os.write(ours, b"\x03")
        while b"interrupted" not in screen:
            screen += os.read(ours, 4096)
        assert process.wait(60) == 130
    finally:
        process.kill()
        os.close(ours)
    assert stored_steps(tmp_path / "runs/counter_job/checkpoints")[-1] == len(
        notes(tmp_path, "step")
    )
