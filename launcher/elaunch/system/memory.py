"""Anonymous files in memory, which processes share by passing the descriptor."""

import contextlib
import ctypes
import functools
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc")
_SHARE_OF_TIME = 0.002
_FIELD = re.compile(r"^(\w+):?\s+(\d+)( kB)?$", re.MULTILINE)


class MemoryHeadroom(NamedTuple):
    free: int
    limit: int
    of: str  # whose limit is the nearest


class MemoryMeter:
    """Weighs processes by their share of anonymous and shared memory.

    Finding what they share walks their page tables, so that is done only as often as it is cheap.
    """

    def __init__(self) -> None:
        self._others_share: dict[int, int] = {}  # by pid
        self._due = 0.0

    def measure(self, pids: Sequence[int], slots: Mapping[int, int]) -> dict[int, int]:
        """`slots` are the bytes of snapshots that each has mapped, which are left out."""
        # A process that comes or goes changes the shares of its whole family.
        changed = self._others_share.keys() != set(pids)
        if changed or time.monotonic() >= self._due:
            began = time.thread_time()
            self._others_share = {pid: _others_share(pid, slots.get(pid, 0)) for pid in pids}
            self._due = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_TIME
        return {
            pid: max(0, _resident(pid) - slots.get(pid, 0) - self._others_share[pid])
            for pid in pids
        }


def _resident(pid: int) -> int:
    status = _numbers(_PROC / f"{pid}/status")
    return sum(status.get(name, 0) for name in ("RssAnon", "RssShmem", "VmSwap"))


def _others_share(pid: int, slots: int) -> int:
    """Slots are shared with the agent alone."""
    shares = _numbers(_PROC / f"{pid}/smaps_rollup")
    own = sum(shares.get(name, 0) for name in ("Pss_Anon", "Pss_Shmem", "SwapPss"))
    return max(0, _resident(pid) - own - slots // 2) if "Pss_Anon" in shares else 0


def headroom(proc: Path = _PROC) -> MemoryHeadroom:
    host = _numbers(proc / "meminfo")
    rooms = [MemoryHeadroom(host["MemAvailable"], host["MemTotal"], "the host")]
    for folder in cgroups(proc):
        with contextlib.suppress(OSError, ValueError):  # no limit, or the word "max"
            old = (folder / "memory.limit_in_bytes").exists()
            names = ("limit_in_bytes", "usage_in_bytes") if old else ("max", "current")
            limit, usage = (int((folder / f"memory.{name}").read_text()) for name in names)
            stat, prefix = _numbers(folder / "memory.stat"), "total_" if old else ""
            kinds = ("active_file", "inactive_file", "slab_reclaimable")
            cache = sum(stat.get(prefix + kind, 0) for kind in kinds)
            rooms.append(MemoryHeadroom(max(0, limit - usage + cache), limit, "the cgroup"))
    return min(rooms, key=lambda each: each.free)


def oom_kills(proc: Path = _PROC) -> int:
    """In our cgroup, or if that cannot be told, on the host."""
    own = next(iter(cgroups(proc)), proc)
    for file in (own / "memory.events", own / "memory.oom_control", proc / "vmstat"):
        if (kills := _numbers(file).get("oom_kill")) is not None:
            return kills
    return 0


@functools.cache
def cgroups(proc: Path = _PROC, controller: str = "memory") -> list[Path]:
    """This process's cgroup and its ancestors, in version 1 or else 2."""
    paths = {}
    for line in _text(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = path
        elif controller in controllers.split(","):
            paths["cgroup"] = path
    wanted = "cgroup" if "cgroup" in paths else "cgroup2"
    for line in _text(proc / "self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, options = source.split()[0], source.split()[-1].split(",")
        if wanted in paths and kind == wanted and (kind == "cgroup2" or controller in options):
            root, top = map(Path, mount.split()[3:5])
            own = Path(paths[wanted])
            # A container may be shown only its own part of the tree.
            folder = top / own.relative_to(root) if own.is_relative_to(root) else top
            return [each for each in (folder, *folder.parents) if each.is_relative_to(top)]
    return []


def _numbers(file: Path) -> dict[str, int]:
    found = _FIELD.findall(_text(file))
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in found}


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    """From libc, because conda-forge's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), f"memfd:{name}")
    return descriptor
