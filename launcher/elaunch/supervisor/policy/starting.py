"""Telling the chosen nodes to start an attempt."""

from elaunch import commands, entries, events
from elaunch.supervisor.policy.attempt import Attempt
from elaunch.supervisor.policy.holdings import buddy_of
from elaunch.supervisor.policy.outbox import Outbox
from elaunch.supervisor.policy.recovery import Recovery
from elaunch.supervisor.policy.rules import Rules
from elaunch.supervisor.policy.tiers import Tiers


def start_attempt(
    nodes: list[events.NodeReady],
    earlier: int,
    rules: Rules,
    recovery: Recovery,
    tiers: Tiers,
    out: Outbox,
    now: float,
) -> Attempt:
    """`earlier` counts the launch's attempts so far."""
    hosts = {ready.node: ready.host for ready in nodes}
    attempt = Attempt(rules.first_attempt + earlier, hosts, rules.workers_per_node, now, now, now)
    attempt.is_first = not earlier
    attempt.shares_store = not any(ready.member.unshared for ready in nodes)
    focus, snapshot = recovery.focus(), tiers.begin(attempt, now)
    out.add(entries.AttemptStarted(attempt.number, attempt.world_size, recovery.reason))
    for place, node in enumerate(hosts):
        start = commands.Start(
            attempt=attempt.number,
            node_rank=place,
            nodes=len(nodes),
            address=nodes[0].address,
            ports=nodes[0].ports,
            restarts=earlier,
            max_restarts=recovery.budget.allowed,
            focus=focus,
            snapshot=snapshot.step if snapshot else None,
            period=tiers.period,
            after_oom=recovery.after_oom,
            taken_in=snapshot.attempt if snapshot else 0,
            storing=tiers.writes.pending,
            buddy=buddy_of(attempt.nodes, place),
            accelerated=recovery.devices.frameworks,
        )
        out.send([node], start)
    if focus.save_first and snapshot and snapshot.step == focus.step:
        tiers.flush(now)
    return attempt
