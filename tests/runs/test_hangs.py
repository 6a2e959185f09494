"""Real ranks hang in real ways. Each is blamed with its evidence, and no healthy rank is."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from harness import ELAUNCH, elaunch, wait_for, workload


def evidence(run):
    return [incident["evidence"] for incident in run.status()["incidents"]]


@pytest.mark.core
def test_an_unchanged_torch_script(launcher):
    words = ("workers.per_node=2", "restart.max=9", "timeouts.step=3", workload("ddp_script"), 12)
    rank_faults = "gil 1 3, stray 0 5, disk 0 7-backward, evaluate 1 9"
    run = launcher.start(*words, RANK_FAULTS=rank_faults, EVALUATIONS=10).finish()
    assert len(run.notes("rank_fault")) == 4
    assert run.blame() == [("hang", [1], None), ("desync", [0], None), ("hang", [0], None)]
    gil, stray, disk = evidence(run)
    assert "rank 0 is waiting for it in all_reduce #" in gil
    assert "holds the GIL" in gil
    assert "rank 0 is in broadcast #" in stray
    assert "rank 0 is in disk wait" in disk
    assert "wait_for_the_disk (" in disk, "only py-spy can read such a process"
    assert "hung in hold_the_gil (script.py:" in run.output
    assert "hold_the_gil" in (run.folder / "run/incidents/0/stacks.txt").read_text()

    why = elaunch("why", "run", "--attempt", 1, cwd=run.folder).stdout
    assert len(why.splitlines()) <= 40
    assert all(words in why for words in ("Cause:   desync", "Culprit: rank 0", "same order"))


@pytest.mark.slow
@pytest.mark.core
def test_a_pipeline_is_blamed_at_the_end_of_its_chain_or_as_a_cycle(launcher):
    words = ("workers.per_node=3", "restart.max=3", "timeouts.step=3", workload("pipeline_script"))
    rank_faults = "hang 2 3-send 0, swap 1 3-send 1, hang 1 3 2"
    run = launcher.start(*words, 6, "pairs,batch,gpipe", RANK_FAULTS=rank_faults).finish()
    assert len(run.notes("rank_fault")) == 3
    assert run.blame() == [("hang", [2], None), ("hang", [1, 2], None), ("hang", [1], None)]
    chain, cycle, _ = evidence(run)
    assert "rank 1 is waiting for it in recv from rank 2\nrank 0 is waiting in recv from" in chain
    assert "rank 2 is waiting for rank 1 in recv from rank 1, called from receive" in cycle
    assert "may read TORCH_" not in run.output, "elaunch's own variables must not end warm starts"


@pytest.mark.slow
@pytest.mark.core
def test_of_two_ranks_the_stray_one_is_blamed_and_an_unwinding_exception_is_shown(launcher):
    words = ("workers.per_node=2", "restart.max=3", "timeouts.step=2", workload("astray_script"))
    rank_faults = "evaluate 0 12 0, raise 1 9-backward 1, oversized 1 9-backward 2"
    run = launcher.start(*words, RANK_FAULTS=rank_faults).finish()
    assert len(run.notes("rank_fault")) == 3
    assert run.blame() == [("desync", [0], None), ("crash", [1], None), ("desync", [1], None)]
    stray, hidden, _ = evidence(run)
    assert "rank 1 is in barrier" in stray
    assert "from scratch" not in stray, "training has gone on since that exception"
    assert 'raise ValueError("a poisoned batch")' in hidden


@pytest.mark.slow
@pytest.mark.core
def test_jax_needs_no_host_name_that_resolves_and_its_desync_is_reported_as_one(launcher):
    unshare = ["unshare", "--uts", "--net", *["--map-root-user"] * (os.getuid() != 0)]
    set_up = ["sh", "-ec", 'hostname unknown.invalid; ip link set lo up; exec "$@"', "sh"]
    if subprocess.run([*unshare, *set_up, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no namespaces")
    words = ("run.dir=run", "workers.per_node=2", "restart.max=1", "timeouts.step=3")
    command = [*unshare, *set_up, ELAUNCH, *words, workload("jax_script"), 6]
    run = launcher.run(command, RANK_FAULTS="stray 1 4").finish()
    assert (run.blame(), len(run.notes("end"))) == ([("desync", [1], None)], 2)
    assert "rank 0 is in train (all-reduce of " in evidence(run)[0]

    refused = launcher.run(command, GLOO_SOCKET_IFNAME="eth9").finish(2)
    assert "no such interface with an address. Set it to one of lo" in refused.output


@pytest.mark.slow
@pytest.mark.core
def test_an_unchanged_jax_script(launcher):
    words = ("workers.per_node=2", "restart.max=9", "timeouts.step=3", "timeouts.stuck=1")
    rank_faults = "spin 0 3, device 1 5, stuck 1 7, leave 1 9, evaluate 0 11"
    run = launcher.start(
        *words, workload("jax_script"), 13, RANK_FAULTS=rank_faults, EVALUATIONS=10, ODD_RANK=1
    )
    assert [blame[:2] for blame in run.finish().blame()] == [
        ("hang", [0]),
        ("device", [1]),
        ("rendezvous", [1]),
        ("silent-exit", [1]),
    ]
    assert len(run.notes("rank_fault")) == 5
    spin, device, stuck, _ = evidence(run)
    assert "rank 1 is waiting for it in the collectives of train" in spin
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in device
    assert "may be stuck" in stuck
    assert "! ranks differ in compiled program jit_train" in run.output


@pytest.mark.slow
def test_a_straggler_is_named_stacks_can_be_read_and_a_frozen_rank_needs_no_deadline(launcher):
    run = launcher.start("workers.per_node=3", workload("ddp_script"), 0, STRAGGLER=2)
    run.until(lambda: "straggler: rank 2" in run.output)
    shown = elaunch("stacks", "run", cwd=run.folder).stdout
    assert "<module> (" in shown
    assert "ddp_script.py" in shown

    os.kill(run.status()["ranks"][1]["pid"], signal.SIGSTOP)
    assert run.finish(1).blame() == [("hang", [1], None)]
    assert "stayed stopped" in run.output
    assert "is failed" in elaunch("stacks", "run", cwd=run.folder).stderr


def test_where_ptrace_is_denied_stacks_still_come_and_equal_ones_are_shown_once(launcher):
    (launcher.folder / "forks.py").write_text(
        "import ctypes, os, signal\n"
        "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE\n"
        "def child_waits(): signal.pause(); child_waits()\n"
        "def rank_waits(): print('ready'); signal.pause(); rank_waits()\n"
        "os.fork() or child_waits()\n"
        "rank_waits()\n"
    )
    unable = ["setpriv", "--bounding-set=-sys_ptrace"] * (os.getuid() == 0)
    run = launcher.run([*unable, ELAUNCH, "run.dir=run", "workers.per_node=2", "forks.py"])
    run.until(lambda: run.output.count("ready") == 2)
    spy = [Path(ELAUNCH).with_name("py-spy"), "dump", f"--pid={run.status()['ranks'][0]['pid']}"]
    assert "Permission" in launcher.run([*unable, *spy]).finish(1).output
    shown = elaunch("stacks", "run", cwd=run.folder).stdout
    assert "ranks 0-1:\n  rank_waits (" in shown
    assert re.search(r"ranks 0-1, child \S+:\n  child_waits \(", shown)


@pytest.mark.slow
def test_a_pause_of_the_agent_or_of_everything_is_no_hang(launcher):
    run = launcher.start("workers.per_node=2", "timeouts.step=3", workload("counter_job"), 0)
    run.until(lambda: len(run.notes("step")) > 10)
    for name in ("AgentActor", ""):
        paused = []
        for process in [psutil.Process(run.process.pid), *run.alive()]:
            # The template's spare ranks and trial forks come and go.
            with contextlib.suppress(psutil.NoSuchProcess):
                if name in " ".join(process.cmdline()[:1]):
                    process.suspend()
                    paused.append(process)
        assert paused
        time.sleep(5)  # the pause itself
        for process in paused:
            with contextlib.suppress(psutil.NoSuchProcess):  # it was already exiting
                process.resume()
        step = run.status()["step"]
        wait_for(lambda step=step: run.status()["step"] > step + 50, lambda: run.output)
    assert (run.status()["attempt"], run.blame()) == (0, [])
