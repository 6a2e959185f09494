"""Real ranks hang in real ways. Each is blamed with its evidence, and no healthy rank is."""

import contextlib
import os
import re
import signal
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


PIPELINE = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
ours, theirs = torch.ones(4), torch.empty(4)
for step in range(6):
    if (rank, step) == (1, 4) and attempt < 2:
        time.sleep(999)
    if attempt == 0:
        dist.send(ours, 0) if rank else dist.recv(theirs, 1)
    else:
        batch = [dist.P2POp(dist.isend, ours, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
        for request in dist.batch_isend_irecv(batch):
            request.wait()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.core
def test_a_torch_rank_that_waits_to_receive_is_not_the_culprit(launcher):
    (launcher.folder / "train.py").write_text(PIPELINE)
    words = ("workers.per_node=2", "restart.max=2", "timeouts.step=2", "train.py")
    run = launcher.start(*words).finish()
    assert run.blame() == [("hang", [1], None)] * 2
    assert all("rank 0 is waiting for it in" in each for each in evidence(run))
    assert "may read TORCH_" not in run.output, "elaunch's own variables must not end warm starts"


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
