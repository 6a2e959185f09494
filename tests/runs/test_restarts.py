"""A rank fails; the group restarts from the last good step, and the right rank is named."""

import itertools
import json
import re

import pytest

import elaunch
from harness import Launcher, workload


def digests(run):
    return sorted((end["rank"], end["digest"]) for end in run.notes("end"))


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("torch_job", 3),
        pytest.param("jax_job", 3, marks=pytest.mark.slow),
        pytest.param("torch_job", 2, marks=pytest.mark.drill),
    ],
)
@pytest.mark.core
def test_a_killed_and_a_raising_rank_change_no_bit(launcher, tmp_path, script, ranks):
    words = (f"workers.per_node={ranks}", "checkpoint.every=4", workload(script), 20)
    with Launcher(tmp_path / "calm") as other:
        calm = other.start(*words).finish()
    run = launcher.start(*words, RANK_FAULTS="kill 1 6, raise 0 13").finish()

    assert len(run.notes("rank_fault")) == 2
    assert run.blame() == [("crash", [1], 6), ("crash", [0], 13)]
    killed, raised = run.status()["incidents"]
    assert "SIGKILL" in killed["evidence"]
    assert "ValueError: a poisoned batch" in raised["evidence"]
    first, second = map(int, re.findall(r"resumed from step (\d+) \(memory\)", run.output))
    assert (4 <= first <= 6, 12 <= second <= 13) == (True, True)
    assert len(digests(run)) == ranks
    assert digests(run) == digests(calm)
    assert not run.alive()


def test_a_script_that_may_not_resume_itself_is_not_restarted_unasked(launcher):
    run = launcher.start(
        "workers.per_node=2", workload("plain"), RANK_FAULTS="raise 1 start"
    ).finish(1)
    assert "restart.max" in run.output
    assert run.blame() == [("crash", [1], None)]
    assert run.status()["state"] == "failed"
    traceback = (run.folder / "run/logs/attempt-0/rank-1.log").read_text()
    assert "a poisoned batch" in traceback
    assert "boot.py" not in traceback


def test_failures_at_start_up_back_off_and_use_the_restart_budget(launcher):
    run = launcher.start(
        "restart.max=3", workload("plain"), RANK_FAULTS="kill 0 start, raise 0 start," * 4
    )
    assert "gave up after 4 failures" in run.finish(1).output
    starts = run.notes("start")
    pauses = [later["time"] - earlier["time"] for earlier, later in itertools.pairwise(starts)]
    assert all(pause >= least for pause, least in zip(pauses, [0.5, 1, 2], strict=True))
    assert [start["env"]["TORCHELASTIC_RESTART_COUNT"] for start in starts] == list("0123")
    ports = [start["env"]["MASTER_PORT"] for start in starts]
    assert all(earlier != later for earlier, later in itertools.pairwise(ports))


def test_deadlines_and_early_exits_are_incidents_too(launcher):
    words = ("workers.per_node=2", "timeouts.step=3", "checkpoint.every=2", workload("counter_job"))
    run = launcher.start(*words, 12, RANK_FAULTS="leave 1 3, hang 0 7").finish()
    assert run.blame() == [("silent-exit", [1], 3), ("hang", [0], 7)]
    assert elaunch.load(run.folder / "run/checkpoints")["count"].tolist() == [12] * 4


@pytest.mark.parametrize("script", ["torch_job", "jax_job"])
@pytest.mark.core
@pytest.mark.slow
def test_a_stuck_rendezvous_names_the_rank_that_never_came(launcher, script):
    words = ("workers.per_node=2", "timeouts.rendezvous=2", "restart.max=0", workload(script), 2)
    run = launcher.start(*words, RANK_FAULTS="hang 1 start").finish(1)
    assert run.blame() == [("rendezvous", [1], None)]


def test_unchanged_scripts_get_the_collective_timeout(launcher):
    (launcher.folder / "both.py").write_text(
        "import json, os, jax, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "jax.distributed.initialize()\n"
        "gloo = dist.group.WORLD._get_backend(torch.device('cpu'))\n"
        "seconds = gloo.options._timeout.total_seconds()\n"
        "seen = [seconds, jax.device_count(), os.environ['XLA_FLAGS']]\n"
        "json.dump(seen, open(f'seen-{dist.get_rank()}', 'w'))\n"
    )
    launcher.start("workers.per_node=2", "timeouts.collective=2h", "both.py").finish()
    seconds, devices, flags = json.loads((launcher.folder / "seen-1").read_text())
    assert (seconds, devices) == (7200, 2)
    assert "--xla_cpu_collective_call_terminate_timeout_seconds=7200" in flags


def test_an_abort_after_the_script_has_succeeded_is_only_a_warning(launcher):
    (launcher.folder / "late.py").write_text(
        "import os\nclass Late:\n    def __del__(self, abort=os.abort): abort()\nlate = Late()\n"
    )
    status = launcher.start("late.py").finish().status()
    assert status["incidents"] == []
    assert "SIGABRT" in status["warnings"][0]["text"]
