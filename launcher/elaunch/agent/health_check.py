"""The quick check that a node passes before it is trained on."""

import os
import shutil
import tempfile
from collections.abc import Iterator

from elaunch.agent.devices import NodeDevices
from elaunch.protocol.commands import CheckHealth
from elaunch.protocol.plan import LaunchPlan
from elaunch.protocol.text import count, encodable, format_size
from elaunch.snapshots.peers import Peers
from elaunch.system import memory

LEAST_DISK = 64 << 20
LEAST_MEMORY = 128 << 20  # for each rank


def problem_of(plan: LaunchPlan, gpus: NodeDevices, peers: Peers, check: CheckHealth) -> str | None:
    return next(map(encodable, _problems(plan, gpus, peers, check)), None)


def _problems(
    plan: LaunchPlan, gpus: NodeDevices, peers: Peers, check: CheckHealth
) -> Iterator[str]:
    # All nodes may share the run folder, and a running job does without it.
    for folder in (plan.node_dir,) if check.again else (plan.run.dir, plan.node_dir):
        try:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"elaunch")
                os.fsync(file.fileno())
            if (free := shutil.disk_usage(folder).free) < LEAST_DISK:
                yield f"only {format_size(free)} is free on the disk of {folder}"
        except OSError as error:
            yield f"cannot write to {folder}: {error.strerror}"
    room, ranks = memory.headroom(), plan.workers_per_node
    if room.free < ranks * LEAST_MEMORY:
        yield f"only {format_size(room.free)} of memory is free, for {count(ranks, 'rank')}"
    yield from gpus.faults(check)
    for node in check.peers:
        try:
            peers.ping(node)
        except ConnectionError:
            yield "it cannot reach one of the other nodes; they need all ports open to each other"
