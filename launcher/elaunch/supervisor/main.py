"""The supervisor's process: start Ray, then feed the policy and carry out what it says.

It is apart from the launcher because a Ray driver exits when its cluster dies, and because Ray
needs an environment of its own. Usage: main CHANNEL_FD
"""

import contextlib
import os
import queue
import shutil
import socket
import sys
import threading
import time
from typing import TypeAlias

from elaunch import processes
from elaunch.channel import Channel
from elaunch.entries import Ended
from elaunch.events import Event, Signalled, StacksWanted, Tick
from elaunch.plan import Plan
from elaunch.supervisor import embedded
from elaunch.supervisor.policy.machine import Policy
from elaunch.supervisor.policy.outbox import Replace, Send
from elaunch.supervisor.policy.rules import Rules

_TICK = 0.25
_LONGEST_WAIT = 2.0  # more than this between two turns means that we ourselves were paused

_FromLauncher: TypeAlias = Plan | Signalled | StacksWanted


def main() -> None:
    launcher: Channel[_FromLauncher] = Channel(
        socket.socket(fileno=int(sys.argv[1])), _FromLauncher
    )
    processes.adopt_orphans()
    plan = launcher.receive()
    assert isinstance(plan, Plan)
    inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
    threading.Thread(target=_follow, args=(launcher, plan, inbox), daemon=True).start()
    embedded.start(plan.node_dir)
    _supervise(launcher, plan, inbox)
    threading.Event().wait()  # the launcher ends Ray, faster than Ray would


def _supervise(
    launcher: Channel[_FromLauncher], plan: Plan, inbox: queue.SimpleQueue[Event]
) -> None:
    from elaunch.supervisor.cluster import Cluster

    run = plan.run
    policy = Policy(
        Rules(
            plan.restarts,
            run.timeouts,
            run.checkpoints,
            plan.diagnosis,
            plan.workers_per_node,
            plan.first_attempt,
            replay=run.replay,
        )
    )
    cluster = Cluster(plan, inbox)
    cluster.add_agent()
    now, ticked, last = 0.0, 0.0, time.monotonic()
    while not policy.ended:
        event: Event = Tick()
        if now - ticked < _TICK:
            with contextlib.suppress(queue.Empty):
                event = inbox.get(timeout=_TICK - (now - ticked))
        now, last = now + min(time.monotonic() - last, _LONGEST_WAIT), time.monotonic()
        ticked = now if isinstance(event, Tick) else ticked
        for output in policy.handle(event, now):
            match output:
                case Send():
                    cluster.send(output.node, output.command)
                case Replace():
                    cluster.replace(output.node)
                case Ended():
                    cluster.close()
                    launcher.send(output)
                case _:
                    launcher.send(output)


def _follow(launcher: Channel[_FromLauncher], plan: Plan, inbox: queue.SimpleQueue[Event]) -> None:
    try:
        while isinstance(message := launcher.receive(), Signalled | StacksWanted):
            inbox.put(message)
    finally:
        # The launcher was killed, so its clearing up falls to us.
        try:
            processes.kill_children()
            shutil.rmtree(plan.node_dir, ignore_errors=True)
        finally:
            os._exit(1)


if __name__ == "__main__":
    main()
