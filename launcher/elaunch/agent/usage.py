"""Measures the CPU time and the I/O of a rank and its descendants between two inspections.

The frameworks' background threads poll even while a rank hangs, so they are left out: by name, or,
since many have no name, because they use so little. A process's totals include its threads that
have ended and the children that it has reaped, so short-lived ones count too.
"""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elaunch.protocol.diagnostics import Usage
from elaunch.system import processes, tcp_traffic

# Threads of elaunch, gloo, torch's store, NCCL, CUDA and gRPC. XLA's `tf_XLA...` threads compute.
_BACKGROUND_THREAD = re.compile(
    r"elaunch-probe|gloo_tcp_loop|pt_(gloo|nccl|tcpstore)|NCCL |cuda(-Evt|0)"
    r"|grpc|event_engine|lifeguard|default-executo|resolver-execut|timer_manager"
)
_POLLING_CPU = 0.02  # the share of a core below which a thread is taken to be only polling
_LOGGING = 64  # bytes a second below which a thread of the rank is taken to be only a heartbeat
_KEEP_ALIVE = 256  # bytes a second on one connection; NCCL's RAS threads exchange fewer
# wandb's helpers sample the machine all the time, but they also upload.
_TRACKER = re.compile(r"wandb|gpu_stats")
_TRACKER_CPU, _TRACKER_IO = 0.05, 64 << 10  # for each second
_TICKS = os.sysconf("SC_CLK_TCK")


class _Counters(NamedTuple):
    name: str = ""
    cpu: float = 0.0
    io: int = 0


@dataclass(frozen=True)
class _ProcessSample:
    total: _Counters
    threads: dict[int, _Counters]
    connections: dict[int, int]  # bytes, by inode


_NEW_PROCESS = _ProcessSample(_Counters(), {}, {})


class UsageMeter:
    def __init__(self) -> None:
        self._mark: tuple[float, dict[int, _ProcessSample]] | None = None

    def mark(self, pid: int, ignored_ports: tuple[int, ...]) -> None:
        self._mark = time.monotonic(), _sample_family(pid, ignored_ports)

    def since_mark(self, pid: int, ignored_ports: tuple[int, ...]) -> Usage:
        if self._mark is None:
            return Usage()
        began, before = self._mark
        family, seconds = _sample_family(pid, ignored_ports), time.monotonic() - began
        used = [
            _used(before.get(each, _NEW_PROCESS), sample, seconds, main_thread=pid)
            for each, sample in family.items()
        ]
        return Usage(seconds, sum(cpu for cpu, _ in used), sum(io for _, io in used))


def _used(
    before: _ProcessSample, now: _ProcessSample, seconds: float, main_thread: int
) -> tuple[float, int]:
    cpu, io = now.total.cpu - before.total.cpu, now.total.io - before.total.io
    for number, thread in now.threads.items():
        earlier = before.threads.get(number, _Counters())
        if _BACKGROUND_THREAD.match(thread.name):
            cpu, io = cpu - (thread.cpu - earlier.cpu), io - (thread.io - earlier.io)
        elif number != main_thread and thread.cpu - earlier.cpu < _POLLING_CPU * seconds:
            cpu -= thread.cpu - earlier.cpu
            if main_thread in now.threads and thread.io - earlier.io < _LOGGING * seconds:
                io -= thread.io - earlier.io
    traffic = (size - before.connections.get(inode, 0) for inode, size in now.connections.items())
    io += sum(size for size in traffic if size > _KEEP_ALIVE * seconds)
    if _TRACKER.match(now.total.name):
        cpu, io = cpu - _TRACKER_CPU * seconds, io - round(_TRACKER_IO * seconds)
    return max(0.0, cpu), max(0, io)


def _sample_family(pid: int, ignored_ports: tuple[int, ...]) -> dict[int, _ProcessSample]:
    traffic, family = tcp_traffic.bytes_by_inode(ignored_ports), {}
    for each in (pid, *processes.descendants_of(pid)):
        with contextlib.suppress(OSError):  # it has ended
            family[each] = _sample_process(Path(f"/proc/{each}"), traffic)
    return family


def _sample_process(folder: Path, traffic: dict[int, int]) -> _ProcessSample:
    threads, connections = {}, {}
    for thread in (folder / "task").iterdir():
        with contextlib.suppress(OSError):
            threads[int(thread.name)] = _counters(thread, with_children=False)
    with contextlib.suppress(PermissionError):
        for descriptor in (folder / "fd").iterdir():
            with contextlib.suppress(OSError):
                # A forked child shares its parent's connections, which must count only once.
                if found := re.fullmatch(r"socket:\[(\d+)\]", os.readlink(descriptor)):
                    connections[int(found[1])] = traffic.pop(int(found[1]), 0)
    return _ProcessSample(_counters(folder, with_children=True), threads, connections)


def _counters(folder: Path, with_children: bool) -> _Counters:
    head, _, tail = (folder / "stat").read_text(errors="replace").rpartition(")")
    ticks = sum(map(int, tail.split()[11 : 15 if with_children else 13]))
    io = 0
    with contextlib.suppress(OSError):  # Some kernels do not count I/O.
        fields = dict(line.split(": ") for line in (folder / "io").read_text().splitlines())
        # Only read_bytes has the reads of a mapped file.
        io = sum(int(fields[name]) for name in ("rchar", "wchar", "read_bytes"))
    return _Counters(head.partition("(")[2], ticks / _TICKS, io)
