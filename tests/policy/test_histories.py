"""Seeded random histories: what must hold in every one of them."""

import collections
import dataclasses
import random

import pytest
from msgspec.structs import replace
from scenario import rules
from simulator import Simulator

from elaunch.policy.saving import snapshot_index
from elaunch.protocol import entries
from elaunch.protocol.plan import NodeConfig
from elaunch.snapshots.slot_table import SlotTable

HAZARDS = {
    "lost": 0.1,
    "late": 0.1,
    "repeated": 0.1,
    "crash": 0.03,
    "nan": 0.02,
    "drift": 0.02,
    "agent dies": 0.01,
    "power cut": 0.02,
    "partition": 0.02,
    "preemption": 0.02,
    "signal": 0.003,
    "unfit": 0.2,
    "skip": 0.2,
    "store fails": 0.1,
    "slow backup": 0.3,
    "backups evicted": 0.01,
    "impatient": 0.3,
}
OUTCOMES = ("finished", "failed", "interrupted", "preempted", "crash", "non-finite", "node-lost")
OUTCOMES += ("resize", "memory", "peers", "lease ran out", "dropped", "stored from a backup")
OUTCOMES += ("lease shortened", "adopted")
OUTCOMES += ("protected",)


COMMANDS = {"save": 0.03, "restart": 0.02, "rewind": 0.02}


def simulate(seed, steered=False, standby=False):
    rng = random.Random(seed)
    least = rng.randint(1, 3)
    counts = sorted({least, *(n for n in range(least, 5) if rng.random() < 0.6)})
    given = rules(max_restarts=rng.choice([1, 3, 100, 100]), every="2s")
    nodes = NodeConfig(tuple(counts), gather=rng.choice([0, 3]), silence=4, long_silence=20)
    given = dataclasses.replace(given, nodes=nodes, clustered=True)
    hazards = {kind: rate for kind, rate in HAZARDS.items() if rng.random() < 0.6}
    hazards |= COMMANDS if steered else {}
    if standby:
        given = dataclasses.replace(given, restart=replace(given.restart, standby=True))
        hazards |= {"crash": 0.1, "standby dies": 0.03}
    simulator = Simulator(rng, given, counts[-1] + rng.randint(0, 1), hazards)
    simulator.run()
    return simulator


def of_kind(simulator, kind):
    return [entry for entry in simulator.journal if isinstance(entry, kind)]


def require_true_journal(simulator):
    ended, incidents, jobs = (
        simulator.journal[-1],
        of_kind(simulator, entries.Incident),
        simulator.jobs,
    )
    failures = [each for each in incidents if each.kind not in ("preempted", "resize")]
    assert not simulator.commands, "a command got no reply"
    assert list(jobs) == list(range(len(jobs)))
    ends = of_kind(simulator, entries.Incident | entries.Steered)
    ended_attempts = [end.attempt for end in ends]
    with_end = [it for it in jobs if it in ended_attempts or not jobs[it].is_refused]
    assert ended_attempts == with_end[: len(ends)]
    assert len(ends) >= len(with_end) - 1
    assert all(0 <= each.delay <= 5 for each in of_kind(simulator, entries.Restarting))
    if ended.state == "finished":
        assert max(simulator.store) == simulator.steps
    elif "times in a row" in ended.reason:
        assert len({(each.kind, each.step) for each in failures[-3:]}) == 1
    elif ended.state == "failed":
        assert len(failures) == simulator.rules.restart.max + 1, "a planned restart was counted"
    else:
        assert simulator.seen["signal"]
    for end in ends:
        following = jobs.get(end.attempt + 1)
        is_kept = isinstance(end, entries.Steered) and end.attempt not in simulator.abandoned
        if is_kept and not simulator.gone and following and following.first_step is not None:
            assert following.first_step >= jobs[end.attempt].step or "rewind" in end.summary
    stored = {each.step for each in of_kind(simulator, entries.CheckpointStored)}
    for incident in incidents:
        job, following = jobs[incident.attempt], jobs.get(incident.attempt + 1)
        if incident.kind in ("crash", "non-finite"):
            assert set(incident.ranks) <= set(job.faults), "a victim was blamed"
        elif incident.kind == "resize":
            assert job.pausing
        planned = job.paused or (incident.kind == "resize" and not simulator.gone)
        # The report of a save can be lost with the agent of rank 0.
        is_unreported = (
            job.paused and job.step not in stored and job.agents[0].node in simulator.gone
        )
        if (
            planned
            and not is_unreported
            and incident.attempt not in simulator.abandoned
            and following
            and following.first_step is not None
            and not following.fell_back
        ):
            assert following.first_step == job.step, "a planned stop lost a step"


def run_histories(seeds, steered=False, standby=False):
    seen = collections.Counter()
    for seed in seeds:
        try:
            simulator = simulate(seed, steered, standby)
            require_true_journal(simulator)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
        seen += simulator.seen
        seen.update(
            [simulator.journal[-1].state, *(i.kind for i in of_kind(simulator, entries.Incident))]
        )
        seen.update(
            "peers" if r.from_peers else r.source for r in of_kind(simulator, entries.Resumed)
        )
    return seen


def test_every_history_ends_for_a_true_reason():
    seen = run_histories(range(300))
    assert min(seen[kind] for kind in (*OUTCOMES, *HAZARDS)) >= 3, seen


def test_every_steering_command_gets_a_true_reply():
    seen = run_histories(range(150), steered=True)
    assert min(seen[f"{command} done"] for command in COMMANDS) >= 30, seen


def test_only_a_standby_that_is_ready_and_fresh_is_promoted():
    seen = run_histories(range(150), steered=True, standby=True)
    assert (seen["promoted"] >= 30, seen["refused"] >= 1) == (True, True), seen


@pytest.mark.drill
@pytest.mark.timeout(3600)
def test_ten_thousand_more():
    print(dict(run_histories(range(300, 10_300))))
    print(dict(run_histories(range(150, 3150), steered=True)))
    print(dict(run_histories(range(150, 3150), steered=True, standby=True)))


def keep_nothing(table, _, keep=SlotTable.keep):
    keep(table, ())


@pytest.mark.parametrize(
    ("target", "name", "flawed", "noticed"),
    [
        (NodeConfig, "lease", property(lambda nodes: 2 * nodes.silence), "two live attempts"),
        (
            snapshot_index.IndexedSnapshot,
            "is_available",
            lambda *_: True,
            "a part is on no node|stuck",
        ),
        (snapshot_index.SnapshotIndex, "_drop", lambda *_: None, "stuck|not good|being sent"),
        (SlotTable, "keep", keep_nothing, "being sent|outlasts any node|on no node"),
    ],
)
def test_the_simulator_notices_a_flawed_rule(monkeypatch, target, name, flawed, noticed):
    monkeypatch.setattr(target, name, flawed)
    with pytest.raises(AssertionError, match=noticed):
        run_histories(range(400, 1400))  # a flaw may show in under 1% of them
