"""The supervisor's process: start Ray, then feed the policy and carry out what it says.

It is apart from the launcher because a Ray driver exits when its cluster dies, and because Ray
needs an environment of its own. Usage: main CHANNEL_FD
"""

import contextlib
import functools
import queue
import socket
import sys
import threading
import time
from typing import Any, TypeAlias

from msgspec.structs import replace

from elaunch.cluster import embedded, external
from elaunch.policy.outbox import Dismiss, Replace, Send
from elaunch.policy.run import Policy
from elaunch.policy.settings import PolicySettings
from elaunch.protocol import commands, entries, events
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import Event, Output, Signalled, StacksRequested, Tick
from elaunch.protocol.joining import JoinRefused, SupervisorConfig
from elaunch.protocol.text import count
from elaunch.system import failures, processes
from elaunch.system.channel import Channel
from elaunch.system.helpers import clean_up_and_exit

_TICK = 0.25
_LONGEST_WAIT = 2.0  # more than this between two turns means that we ourselves were paused

_FromLauncher: TypeAlias = SupervisorConfig | Signalled | StacksRequested


def main() -> None:
    launcher: Channel[_FromLauncher] = Channel(
        socket.socket(fileno=int(sys.argv[1])), _FromLauncher
    )
    processes.adopt_orphans()
    processes.wake_when_orphaned()
    processes.raise_file_limit()
    failures.report_failed_threads("the supervisor", functools.partial(_warn, launcher))
    brief = launcher.receive()
    assert isinstance(brief, SupervisorConfig)
    plan, reserve = brief.plan, {}
    inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
    threading.Thread(target=_follow, args=(launcher, plan.node_dir, inbox), daemon=True).start()
    try:
        if brief.external_cluster:
            reserve = external.connect(brief.external_cluster[0], plan)
            each = f"{count(reserve['num_gpus'], 'GPU')} and {count(reserve['num_cpus'], 'core')}"
            launcher.send(entries.Notice(f"each node reserves {each} (cluster.gpus, cluster.cpus)"))
        else:
            embedded.start(plan.node_dir, plan.address, brief.hosting[0] if brief.hosting else 0)
            watch = functools.partial(_watch_ray, launcher, plan.node_dir, inbox)
            threading.Thread(target=watch, daemon=True).start()
    except UsageError as error:
        launcher.send(JoinRefused(str(error)))
    else:
        _supervise(launcher, brief, reserve, inbox)
    threading.Event().wait()  # the launcher ends Ray, faster than Ray would


def _supervise(
    launcher: Channel[_FromLauncher],
    brief: SupervisorConfig,
    reserve: dict[str, Any],
    inbox: queue.SimpleQueue[Event],
) -> None:
    from elaunch.cluster.agent_pool import AgentPool
    from elaunch.cluster.placer import AgentPlacer

    shown: set[str] = set()

    def tell(news: Event | Output | entries.Notice) -> None:
        if isinstance(news, Output):
            launcher.send(news)
        elif not isinstance(news, entries.Notice):
            inbox.put(news)
        elif news.text not in shown:  # a broken node keeps applying again
            shown.add(news.text)
            launcher.send(news)

    policy, cluster = Policy(_rules_of(brief)), AgentPool(tell)
    supply = AgentPlacer(brief, cluster, reserve, inbox.put)
    now, ticked, last = 0.0, 0.0, time.monotonic()
    while not policy.ended:
        event: Event = Tick()
        if now - ticked < _TICK:
            with contextlib.suppress(queue.Empty):
                event = inbox.get(timeout=_TICK - (now - ticked))
        now, last = now + min(time.monotonic() - last, _LONGEST_WAIT), time.monotonic()
        ticked = now if isinstance(event, Tick) else ticked
        if isinstance(event, events.NodeReady) and event.member.ray_node:
            supply.note_place(event.node, event.member.ray_node)
        if isinstance(event, events.NodeLost) and event.node == supply.own:
            _show_ray_errors(launcher, brief.plan.node_dir)
        for decision in policy.handle(event, now):
            match decision:
                case Send():
                    cluster.send(decision.node, decision.command)
                case Replace():
                    cluster.remove(decision.node)
                    supply.replace(decision.node)
                case Dismiss():
                    cluster.dismiss(decision.node, decision.ended)
                    supply.replace(decision.node)
                case entries.Ended():
                    cluster.close(decision, supply.own)
                    launcher.send(decision)
                case _:
                    launcher.send(decision)
                    if brief.hosting and (news := _news_for_all(decision)):
                        cluster.send_to_all(commands.ShowEntry(news), but=supply.own)


def _rules_of(brief: SupervisorConfig) -> PolicySettings:
    plan = brief.plan
    return PolicySettings(
        plan.restart,
        plan.timeouts,
        plan.checkpoint,
        plan.snapshot,
        plan.logs,
        plan.workers,
        plan.command,
        plan.first_attempt,
        plan.run.replay,
        plan.nodes,
        clustered=plan.member is not None,
        needs_store=brief.needs_store,
    )


def _news_for_all(entry: object) -> entries.Entry | None:
    """The few things that the other nodes' consoles show too."""
    if isinstance(entry, entries.Incident):
        return replace(entry, evidence="", excerpt=(), stacks=None)
    return entry if isinstance(entry, entries.Resumed | entries.Membership) else None


def _watch_ray(
    launcher: Channel[_FromLauncher], node_dir: str, inbox: queue.SimpleQueue[Event]
) -> None:
    server = embedded.await_dead_server()
    _show_ray_errors(launcher, node_dir)
    inbox.put(events.RayDied(server))


def _show_ray_errors(launcher: Channel[_FromLauncher], node_dir: str) -> None:
    if lines := failures.ray_errors(node_dir):
        _warn(launcher, "\n  ".join(lines))


def _warn(launcher: Channel[_FromLauncher], text: str) -> None:
    launcher.send(entries.Notice(text, warning=True))


def _follow(
    launcher: Channel[_FromLauncher], node_dir: str, inbox: queue.SimpleQueue[Event]
) -> None:
    try:
        while isinstance(message := launcher.receive(), Signalled | StacksRequested):
            inbox.put(message)
    finally:
        clean_up_and_exit(node_dir)


if __name__ == "__main__":
    main()
