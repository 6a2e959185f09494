"""Jobs in a real cgroup that is killed whole at its limit, as a Kubernetes container is."""

import shutil

import pytest

from cgroups import Cgroup
from elaunch.journal import jsonl
from elaunch.protocol import entries
from harness import ELAUNCH, elaunch, free_port, workload

LIMIT = 1536 << 20
JOB = ("workers.per_node=2", workload("greedy_job"))


@pytest.fixture
def container():
    with Cgroup(LIMIT) as cgroup:
        cgroup.kill_as_group()
        yield cgroup


def recorded(run_dir, kind):
    return [line.entry for line in jsonl.read_events(run_dir, 1) if isinstance(line.entry, kind)]


def start(launcher, container, *words, **env):
    guard = ["memory.guard=true"] * container.is_v1
    return launcher.run([*container.enter, ELAUNCH, "run.dir=run", *guard, *words], **env)


@pytest.mark.parametrize(
    "pace", [pytest.param(0.02, marks=pytest.mark.slow), pytest.param(0, marks=pytest.mark.drill)]
)
def test_a_rank_that_would_reach_the_limit_is_named_and_restarted(launcher, container, pace):
    run = start(launcher, container, *JOB, GREED=-1, PACE=pace).finish()
    assert run.blame() == [("oom", [1], 20)]
    assert "elaunch ended its ranks" in run.output


@pytest.mark.drill
def test_a_job_that_fills_the_page_cache_and_nearly_the_limit_lives_and_saves(launcher):
    with Cgroup(3584 << 20) as container:
        container.kill_as_group()
        run = start(launcher, container, *JOB, GREED=165, CACHE=1500, STEPS=150).finish()
    assert (run.blame(), "is nearly full" in run.output) == ([], True)
    stored = recorded(run.folder / "run", entries.CheckpointStored)
    assert any(20 < each.step < 150 for each in stored)


@pytest.mark.drill
def test_a_job_that_stops_just_short_of_a_small_limit_lives(launcher, container):
    """What is left is too little for the uploader, so the ranks store the last step."""
    run = start(launcher, container, *JOB, GREED=60).finish()
    assert (run.blame(), "the uploader cannot start" in run.output) == ([], True)


@pytest.mark.drill
def test_snapshots_make_way_for_a_sudden_allocation(launcher):
    with Cgroup(3 << 30) as container:
        container.kill_as_group()
        run = start(launcher, container, JOB[1], GREED=3000, STATE=300, LEAST=2550).finish()
    modes = [each.mode for each in recorded(run.folder / "run", entries.SnapshotModeChanged)]
    assert (run.blame(), modes[0], modes[-1]) == ([], "memory", "off")


@pytest.mark.drill
def test_a_head_that_is_killed_whole_is_explained_by_the_next_pod(launcher, container):
    words = ("checkpoint.url=store", "memory.guard=false", *JOB)
    start(launcher, container, *words, GREED=-1, PACE=0.2).finish(-9)
    assert "probably ran out of memory" in elaunch("why", "run", cwd=launcher.folder).stdout
    shutil.rmtree(launcher.folder / "run")
    run = launcher.start(*words, GREED=-1).finish()
    assert "probably ran out of memory, and rank 1 used the most" in run.output
    assert run.blame() == [("oom", [1], 20)]


@pytest.mark.drill
def test_a_follower_that_is_killed_whole_is_no_lost_node(launcher, container):
    words = [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--nnodes=2", "checkpoint.url=store"]
    words += ["memory.guard=false", *JOB]
    env = {"ELAUNCH_TOKEN": "token", "GREED": -1}
    head = launcher.start("--node-rank=0", *words, **env)
    start(launcher, container, "--node-rank=1", *words, **env).finish(-9)
    launcher.start("--node-rank=1", *words, **env).finish()
    assert head.finish().blame() == [("oom", [3], 20)]
