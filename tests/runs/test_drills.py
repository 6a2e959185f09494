"""The long drills of diagnosis. `tests/run -m drill -s` prints their figures."""

import collections
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Launcher, workload

pytestmark = [pytest.mark.drill, pytest.mark.timeout(2 * 3600)]

KINDS = {
    **dict.fromkeys(("kill", "raise", "abort", "segfault", "linger"), "crash"),
    **dict.fromkeys(("hang", "spin", "gil", "disk", "freeze"), "hang"),
    **dict.fromkeys(("leave", "quit"), "silent-exit"),
    "device": "device",
    "stuck": "rendezvous",
    "stray": "desync",
}
SCRIPTS = ("ddp_script", "jax_script", "torch_job", "jax_job")
PIPELINE_WAYS = ("blocking", "async", "batch", "objects", "any", "pairs", "gpipe")
LAUNCHES, PIPELINE_LAUNCHES, FAULTS_EACH = 24, 6, 9
SOAK_SECONDS = 30 * 60


def faults_of(seed):
    """The script, its ranks, and one (fault, rank, moment, expected incident) for each attempt."""
    rng, script = random.Random(seed), SCRIPTS[seed % len(SCRIPTS)]
    ranks = rng.choice([2, 3])
    faults = []
    for attempt in range(FAULTS_EACH):
        rank_fault, step = rng.choice(list(KINDS)), 6 * attempt + rng.randint(3, 5)
        moment = rng.choice([step, f"{step}-backward"]) if "script" in script else step
        kind = KINDS[rank_fault]
        if (
            attempt % 3 == 0
            and rank_fault not in ("stray", "stuck", "device")
            and rng.random() < 0.5
        ):
            moment = "start"
            kind = "rendezvous" if kind == "hang" and rank_fault != "freeze" else kind
        faults.append((rank_fault, rng.randrange(ranks), moment, kind))
    return script, ranks, faults


def pipeline_faults_of(seed):
    """The stages, how they talk in each attempt, and the faults, as `faults_of` gives them."""
    rng = random.Random(seed)
    ranks, ways, faults = rng.choice([2, 3, 4]), rng.choices(PIPELINE_WAYS, k=FAULTS_EACH), []
    for way in ways:
        step = rng.randint(3, 5)
        if way not in ("any", "gpipe") and rng.random() < 0.3:
            faults.append(("swap", rng.randrange(ranks - 1), f"{step}-send", "hang"))
        else:
            moments = [step, f"{step}-send", *[f"{step}-backward"] * (way != "gpipe")]
            rank_fault = rng.choice(["hang", "hang", "spin", "gil", "disk"])
            faults.append((rank_fault, rng.randrange(ranks), rng.choice(moments), "hang"))
    return ranks, ways, faults


def culprits_of(fault):
    """A stage that receives before it sends forms a cycle with the next one."""
    return [fault[1], fault[1] + 1] if fault[0] == "swap" else [fault[1]]


def drill(folder, seed):
    if seed < LAUNCHES:
        (script, ranks, faults), arguments = faults_of(seed), [6 * FAULTS_EACH + 3]
    else:
        ranks, ways, faults = pipeline_faults_of(seed)
        script, arguments = "pipeline_script", [8, ",".join(ways)]
    rank_faults = ",".join(f"{m} {rank} {when} {n}" for n, (m, rank, when, _) in enumerate(faults))
    deadlines = ("timeouts.step=6", "timeouts.rendezvous=20", "timeouts.stuck=2")
    words = (f"workers.per_node={ranks}", "restart.max=99", "checkpoint.every=2", *deadlines)
    with Launcher(folder / f"seed-{seed}") as launcher:
        run = launcher.start(*words, workload(script), *arguments, RANK_FAULTS=rank_faults)
        assert run.process.wait(1200) == 0, run.output
        assert len(run.notes("rank_fault")) == FAULTS_EACH, run.output
        blame = run.blame()
    assert len(blame) == FAULTS_EACH, run.output
    return [(seed, script, fault, found[:2]) for fault, found in zip(faults, blame, strict=True)]


def test_seeded_faults_are_all_caught_and_blamed_on_the_right_rank(tmp_path):
    seeds = range(LAUNCHES + PIPELINE_LAUNCHES)
    with ThreadPoolExecutor(2) as pool:
        launches = [pool.submit(drill, tmp_path, seed) for seed in seeds]
    results = [result for launch in launches for result in launch.result()]
    wrong_rank = [r for r in results if r[3][1] != culprits_of(r[2])]
    wrong_kind = [r for r in results if r[3][0] != r[2][3]]
    print(dict(collections.Counter(fault[0] for _, _, fault, _ in results)))
    print(f"{len(results)} caught; wrong rank: {wrong_rank}; wrong kind: {wrong_kind}")
    assert len(results) >= 200
    assert max(len(wrong_rank), len(wrong_kind)) <= 0.02 * len(results)


def test_a_ray_that_does_not_come_up_is_started_again(launcher):
    # Ray's profiler hook makes the first raylet fail before it registers. A kill from outside could
    # come after it registers, and Ray would then end the process that is connecting.
    wrapper = launcher.folder / "bin/valgrind"
    wrapper.parent.mkdir()
    wrapper.write_text('#!/bin/sh\nmkdir "$0.ran" 2>/dev/null && exit 1\nshift\nexec "$@"\n')
    wrapper.chmod(0o755)
    path = f"{wrapper.parent}:{os.environ['PATH']}"
    # The variable is set in-process, since the launcher hides the user's RAY_ variables from Ray.
    hook = "import os; os.environ['RAY_RAYLET_VALGRIND_PROFILER'] = '1'"
    wrapper.with_name("sitecustomize.py").write_text(hook)
    run = launcher.start(workload("plain"), PATH=path, PYTHONPATH=wrapper.parent)
    assert run.finish().blame() == []
    assert "timed out during startup" in (run.folder / "run/logs/launcher.log").read_text()


def test_healthy_irregular_work_on_overloaded_cores_is_never_killed(tmp_path):
    end = time.time() + SOAK_SECONDS
    with (
        Launcher(tmp_path) as burners,
        Launcher(tmp_path / "torch") as one,
        Launcher(tmp_path / "jax") as two,
        Launcher(tmp_path / "api") as three,
    ):
        for _ in os.sched_getaffinity(0):
            burners.run([sys.executable, "-c", "while True: pass"])
        runs = [
            launcher.start(
                "workers.per_node=2",
                "checkpoint.every=40",
                workload("irregular"),
                launcher.folder.name,
                end,
            )
            for launcher in (one, two, three)
        ]
        for run in runs:
            assert run.process.wait(SOAK_SECONDS + 900) == 0, run.output
            status, spells = run.status(), run.notes("spell")
            counts = dict(collections.Counter(spell["kind"] for spell in spells))
            longest = max(spell["seconds"] for spell in spells)
            print(
                run.folder.name,
                counts,
                f"longest: {longest:.0f} s,",
                len(status["warnings"]),
                "warnings",
            )
            assert (status["attempt"], status["incidents"]) == (0, [])
            assert longest > 300
            assert counts["upload"] == 1
