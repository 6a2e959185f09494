"""What happens when SIGSTOP stops one of elaunch's own processes and no SIGCONT follows."""

import subprocess
import sys
import time

import psutil
import pytest

from elaunch.launcher.children import StoppedProcessMonitor
from elaunch.system import processes
from harness import wait_for, workload

FAMILY = """
import subprocess, sys
for alone in (False, True):
    subprocess.Popen(["cat"], start_new_session=alone)
print(flush=True)
sys.stdin.read()
"""


def test_a_helper_is_continued_after_ten_seconds_and_a_rank_is_left_to_the_policy(monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", FAMILY], start_new_session=True, **pipes
    ) as server:
        server.stdout.readline()
        family = [server.pid, *processes.children_of(server.pid)]  # then a template, and a rank
        for pid in family:
            psutil.Process(pid).suspend()
        try:
            wait_for(lambda: set(map(processes.state_of, family)) == {"T"})
            stopped, told = StoppedProcessMonitor(), {}
            with monkeypatch.context() as patch:
                for now in [0, *range(1000, 1030)]:  # the launcher is paused too, at first
                    patch.setattr(time, "monotonic", lambda now=now: now)
                    told[now] = stopped.continue_overdue({server.pid: "the fork server"})
            assert {now: len(notices) for now, notices in told.items() if notices} == {1008: 2}
            assert [processes.state_of(pid) == "T" for pid in family] == [False, False, True]
        finally:
            for pid in family:
                psutil.Process(pid).resume()


@pytest.mark.slow
def test_the_only_agent_is_replaced_after_the_silence_that_was_asked_for(launcher):
    words = ("nodes.silence=8s", "restart.max=1", workload("plain"))
    run = launcher.start(*words, RANK_FAULTS="hang 0 start")
    run.until(lambda: run.notes("rank_fault"))
    run.named("ray::AgentActor")[0].suspend()
    assert run.finish().blame() == [("node-lost", [0], None)]
    assert not run.alive()


@pytest.mark.slow
def test_stopped_helpers_still_clean_up_after_a_killed_launcher(launcher):
    run = launcher.start(workload("plain"), RANK_FAULTS="hang 0 start")
    run.until(lambda: run.notes("rank_fault"))
    for name in ("elaunch.supervisor.main", "elaunch.forkserver.server"):
        run.named(name)[0].suspend()
    run.process.kill()
    wait_for(lambda: not run.alive(), lambda: str(run.alive()))
