"""One attempt's memory, disks, GPUs and side logs.

Any of these reads can block on a sick machine, so they have a thread of their own.
"""

import collections
import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from elaunch.agent.health_check import NodeDevices
from elaunch.agent.log_matching import ExternalLogs
from elaunch.protocol.diagnostics import MemoryGrowth
from elaunch.protocol.events import MemoryReport, NodeDiagnostics, RankStatus
from elaunch.protocol.plan import LaunchPlan
from elaunch.protocol.text import encodable, format_size
from elaunch.snapshots.server import SnapshotServer
from elaunch.system import memory
from elaunch.system.processes import children_of, state_of
from elaunch.system.status_page import RankCounters

# A window lasts until every rank has had this many of both, so that it spans several steps.
_LOOKS, _COLLECTIVES, _OPTIMIZER_STEPS = 80, 5, 3


class WaitMeter:
    def __init__(self) -> None:
        self._opened: dict[int, RankCounters] = {}

    def shares(self, counts: dict[int, RankCounters]) -> dict[int, float] | None:
        """By rank, each time that a window closes."""
        if counts.keys() != self._opened.keys():
            self._opened = counts
        if not counts or not all(_spans(self._opened[rank], now) for rank, now in counts.items()):
            return None
        opened, self._opened = self._opened, counts
        return {
            rank: (now.waits - opened[rank].waits) / (now.polls - opened[rank].polls)
            for rank, now in counts.items()
        }


def _spans(then: RankCounters, now: RankCounters) -> bool:
    steps = now.optimizer_steps - then.optimizer_steps
    return (
        now.polls - then.polls >= _LOOKS
        and now.collectives - then.collectives >= _COLLECTIVES
        and (steps >= _OPTIMIZER_STEPS or not now.optimizer_steps)
    )


_INTERVAL = 0.5
_SHARE_OF_TIME = 0.05  # the most that weighing takes, when processes keep coming and going
_FAMILY_INTERVAL, _GPU_INTERVAL = 2.0, 5.0
_MOST_GROWERS = 3


class ResourceMonitor:
    def __init__(
        self,
        node: int,
        attempt: int,
        plan: LaunchPlan,
        gpus: NodeDevices,
        snapshot_server: SnapshotServer,
        emit: Callable[[MemoryReport | NodeDiagnostics], None],
    ) -> None:
        self.ranks: dict[int, tuple[int, RankStatus]] = {}  # with pid; the loop replaces it whole
        self._node, self._attempt, self._plan, self._emit = node, attempt, plan, emit
        self._gpus, self._snapshot_server = gpus, snapshot_server
        self._scales = memory.MemoryMeter()
        self._family: dict[int, tuple[int, str]] = {}
        self._family_due = 0.0
        self._ending = threading.Event()
        self._surveyed = threading.Event()
        self._sizes: dict[tuple[int, str], int] = {}  # by rank and kind of process
        self._growth: collections.Counter[tuple[int, str, str]] = collections.Counter()
        threading.Thread(target=self._run, name="monitor", daemon=True).start()

    def survey(self) -> None:
        """The attempt is ending."""
        self._ending.set()

    def wait_for_survey(self, timeout: float) -> None:
        self._ending.set()
        self._surveyed.wait(timeout)

    def _run(self) -> None:
        try:
            self._follow()
        finally:
            self._surveyed.set()

    def _follow(self) -> None:
        side_logs = ExternalLogs(self._plan.logs.extra, self._plan.logs.causes)
        oom_kills, gpus = memory.oom_kills(), self._gpus
        gpus.new_errors()  # those of earlier times
        # A rank's GPU memory is gone with the rank, so it is noted as we go.
        gpu_states, gpus_due, pause = gpus.states(), 0.0, _INTERVAL
        while not self._ending.wait(pause):
            began = time.thread_time()
            self._weigh()
            pause = max(_INTERVAL, (time.thread_time() - began) / _SHARE_OF_TIME)
            if time.monotonic() >= gpus_due:
                gpu_states, gpus_due = gpus.states(), time.monotonic() + _GPU_INTERVAL
        resources = [self._host(), *gpus.new_errors(), *gpu_states]
        oom_kills = memory.oom_kills() - oom_kills
        self._emit(
            NodeDiagnostics(
                self._node, self._attempt, resources, side_logs.relevant_lines(), oom_kills
            )
        )

    def _weigh(self) -> None:
        ranks, sizes = self.ranks, collections.Counter[tuple[int, str]]()
        roles = {pid: (rank, "") for rank, (pid, _) in ranks.items()} | self._children()
        mapped = self._snapshot_server.mapped_bytes
        if mapped is None:
            return  # a rank is mapping a slot, which would look like a spike
        slots = {ranks[rank][0]: size for rank, size in mapped.items() if rank in ranks}
        weights = self._scales.measure(list(roles), slots)
        if self._snapshot_server.mapped_bytes != mapped:
            return
        for pid, size in weights.items():
            sizes[roles[pid]] += size
        for rank, name in sizes.keys() | self._sizes.keys():
            if self._sizes and rank in ranks:
                process = f"rank {rank}'s child {name}" if name else f"rank {rank}"
                change = sizes[rank, name] - self._sizes.get((rank, name), 0)
                self._growth[rank, process, ranks[rank][1].phase_name()] += change
        # What start-up and the first step take is no leak.
        if self._sizes or any(position.stepping for _, position in ranks.values()):
            self._sizes = dict(sizes)
        # The snapshots are given up before memory runs out.
        used, room = sizes.total(), memory.headroom().free + self._snapshot_server.held_bytes
        self._snapshot_server.set_rank_memory(used)
        if self._plan.memory.limit is not None:
            room = min(room, self._plan.memory.limit - used)
        growers = self._growth.most_common(_MOST_GROWERS)
        growth = [
            MemoryGrowth(*where, size) for where, size in growers if size * 20 > growers[0][1] > 0
        ]
        by_rank = collections.Counter[int]()
        for (rank, _), size in sizes.items():
            by_rank[rank] += size
        self._emit(MemoryReport(self._node, self._attempt, used, room, growth, dict(by_rank)))

    def _children(self) -> dict[int, tuple[int, str]]:
        """With their ranks and names. Finding them reads a file for each thread of each rank."""
        if time.monotonic() >= self._family_due or not all(map(state_of, self._family)):
            self._family, self._family_due = {}, time.monotonic() + _FAMILY_INTERVAL
            for rank, (pid, _) in self.ranks.items():
                for child in _descendants(pid):
                    with contextlib.suppress(OSError):
                        name = Path(f"/proc/{child}/comm").read_text(errors="replace").strip()
                        self._family[child] = rank, name
        return self._family

    def _host(self) -> str:
        room = memory.headroom()
        parts = [f"{format_size(room.free)} of {room.of}'s {format_size(room.limit)} of memory"]
        disks: dict[int, str] = {}
        for folder in self._plan.watched_folders:
            with contextlib.suppress(OSError):
                free = format_size(shutil.disk_usage(folder).free)
                disks.setdefault(os.stat(folder).st_dev, f"{free} on {_mount_of(folder)}")
        return "free: " + ", ".join([*parts, *disks.values()])


def _mount_of(folder: str) -> str:
    path = Path(folder).resolve()
    return encodable(str(next(each for each in (path, *path.parents) if each.is_mount())))


def _descendants(pid: int) -> list[int]:
    return [each for child in children_of(pid) for each in (child, *_descendants(child))]
