"""Seeded random histories: what must hold in every one of them."""

import collections
import random

from cluster_model import Cluster

from elaunch import entries


def history(seed):
    chance = random.Random(seed)
    budget = chance.randrange(6)
    cluster = Cluster(chance, chance.randint(1, 4), budget, total_steps=30)
    signal_at = chance.choice([None, None, chance.randrange(80)])
    ended = cluster.run(chance.choice([0, 0.003, 0.03]), chance.choice([0, 0.004]), signal_at)
    return cluster, ended, budget, signal_at


def of_kind(cluster, kind):
    return [entry for entry in cluster.journal if isinstance(entry, kind)]


def test_every_history_ends_for_a_true_reason():
    seen = collections.Counter()
    for seed in range(400):
        cluster, ended, budget, signal_at = history(seed)
        attempts = [started.attempt for started in of_kind(cluster, entries.AttemptStarted)]
        incidents = of_kind(cluster, entries.Incident)
        failures = [incident for incident in incidents if incident.kind != "preempted"]
        seen.update([ended.state, *(incident.kind for incident in incidents)])

        seen["from memory"] += sum(steps != {None} for steps in cluster.restored.values())
        assert all(len(steps) == 1 for steps in cluster.restored.values()), seed
        assert attempts == list(range(len(attempts))), seed
        assert len(attempts) <= budget + 1, seed
        assert [incident.attempt for incident in incidents] == attempts[: len(incidents)], seed
        assert len(incidents) >= len(attempts) - 1, seed
        assert all(0 <= each.delay <= 5 for each in of_kind(cluster, entries.Restarting)), seed
        if ended.state == "finished":
            assert not cluster.faults[attempts[-1]], seed
        elif "times running" in ended.reason:
            assert [(f.kind, f.step) for f in failures[-3:]] == [
                ("crash", failures[-1].step)
            ] * 3, seed
        elif ended.state == "failed":
            assert len(failures) == budget + 1, seed
        else:
            assert signal_at is not None, seed
        for incident in failures:
            faults = cluster.faults[incident.attempt]
            if any(rank is None for _, rank in faults):
                assert incident.kind == "node-lost", seed
            else:
                assert (incident.kind, incident.ranks) == ("crash", [min(faults)[1]]), seed
    kinds = ("finished", "failed", "interrupted", "preempted", "crash", "node-lost", "from memory")
    assert min(seen[kind] for kind in kinds) >= 10, seen
