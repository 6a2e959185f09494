"""The real torch sensor and the real policy, over a torch whose NCCL back ends are simulated.

What goes into the flight recorder, and when, follows ProcessGroupNCCL.cpp ("nccl"), and
FlightRecorderHook.cpp with nccl2/ProcessGroupNCCLBackend.cpp ("nccl2").
"""

import json
import os
import sys
import time
from collections import deque
from datetime import timedelta
from types import SimpleNamespace as Namespace

from scenario import WORKERS, Scenario, ranks_of, rules

from elaunch.frameworks import private_apis
from elaunch.frameworks.torch.sensor import TorchSensor
from elaunch.protocol import events
from elaunch.protocol.diagnostics import Frame, ProcessStacks, RankInspection, ThreadStack
from elaunch.system.status_page import StatusPage

VERSIONS = {"nccl": "2.11.0", "nccl2": "2.16.0"}
IN_SCRIPT = Frame("train", "/home/me/train.py", 9)


def in_torch(function):
    return Frame(function, "/site-packages/torch/distributed/distributed_c10d.py", 1)


class Recorder:
    def __init__(self):
        self.entries, self.status, self.config = deque(maxlen=2000), {}, {}
        self.broken, self.full_dumps = False, 0

    def dump(self, with_entries, only_active):
        trace = {"version": "2.10", "pg_config": self.config}
        trace["groups" if self.broken else "pg_status"] = {
            group: {f"last_{what}_collective": str(number) for what, number in status.items()}
            for group, status in self.status.items()
        }
        self.full_dumps += with_entries
        if with_entries and self.entries:
            trace["entries"] = list(self.entries)
        return json.dumps(trace).encode()


class Work:
    def __init__(self, group, entry=None, number=None):
        self.group, self.entry, self.number, self.over = group, entry, number, False

    def start(self):
        if self.group.backend == "nccl" and os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1":
            self.entry["state"] = "started"
        return self

    def finish(self):
        self.over = True
        if self.entry:
            self.entry.update(state="completed", retired=True)
            self.group.status["completed"] = self.number

    def is_completed(self):
        return self.over

    def get_future_result(self):
        return Namespace(done=self.is_completed)

    def wait(self):
        return True


class Group:
    """A process group and its one back end."""

    _device_types = ("cuda",)

    def __init__(self, rank, name, ranks, timeout):
        self.group_name, self.ranks, self.timeout = name, ranks, timeout
        self.backend, self.recorder, self.me = rank.backend, rank.recorder, ranks.index(rank.rank)
        self.status = {"enqueued": -1, "started": -1, "completed": -1}
        self.collectives = self.p2ps = self.operations = 0

    def name(self):
        return self.backend

    def _get_backend(self, device):
        return self

    def _get_sequence_number_for_group(self):
        return self.collectives

    def _start_coalescing(self, device):
        pass

    def _end_coalescing(self, device):
        if self.backend == "nccl2":
            return Work(self)
        return self._enqueue(self._record("coalesced", sizes=[]), self.p2ps)

    def collective(self, name="all_reduce", size=20):
        self.collectives += 1
        return self._enqueue(self._record(name, [[size]]), self.collectives)

    def p2p(self, name, peer):
        self.p2ps += 1
        return self._enqueue(self._record_p2p(name, peer), self.p2ps)

    def send(self, tensors, peer, tag):
        return self._issue("send", peer)

    def recv(self, tensors, peer, tag):
        return self._issue("recv", peer)

    def recv_anysource(self, tensors, tag):
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")

    def _issue(self, name, peer):
        self.while_connecting()
        work = self.p2p(name, self.ranks[peer]).start()
        work.__class__ = self.work_class
        return work

    def while_connecting(self):
        """A test replaces this, to act while the first send or receive of a pair blocks."""

    def batch(self, **peers):
        self._start_coalescing("cuda")
        self.p2ps += self.backend == "nccl"
        for name, peer in peers.items():
            if self.backend == "nccl":
                self._record_p2p(name, peer)
            else:
                self.p2p(name, peer).finish()  # it returns a CompletedWork
        return self._end_coalescing("cuda")

    def block_in_creation(self):
        if self.backend == "nccl":
            self.collectives += 1
        else:
            self.collective()  # the hook runs before the back end does

    def block_in_connecting(self):
        if self.backend == "nccl":  # an event that was never recorded counts as complete
            self.collectives += 1
            self._record("all_reduce", [[20]])["state"] = "completed"
        else:
            self.collective()

    def capture_p2p(self, name, peer):
        if self.backend == "nccl":  # recorded, and never given to the watchdog
            self.p2ps += 1
            self._record_p2p(name, peer)

    def _record_p2p(self, name, peer):
        arrow = "->" if name == "send" else "<-"
        return self._record(f"{name} {self.me}{arrow}{self.ranks.index(peer)}", [[8]], is_p2p=True)

    def _record(self, name, sizes, is_p2p=False):
        self.operations += 1
        self.recorder.config[self.group_name] = {"ranks": str(self.ranks)}
        self.recorder.status[self.group_name] = self.status
        entry = {
            "profiling_name": f"{self.backend}:{name}",
            "process_group": [self.group_name, "undefined"],
            "collective_seq_id": self.collectives,
            "p2p_seq_id": self.p2ps,
            "is_p2p": is_p2p,
            "input_sizes": sizes,
            "input_dtypes": ["Float"] * len(sizes),
            "state": "scheduled",
            "retired": False,
            "time_created_ns": time.time_ns(),
            "timeout_ms": self.timeout // timedelta(milliseconds=1),
        }
        self.recorder.entries.append(entry)
        return entry

    def _enqueue(self, entry, number):
        self.status["enqueued"] = number if self.backend == "nccl" else self.operations - 1
        return Work(self, entry, self.status["enqueued"])


class Graph:
    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        pass


class Rank:
    def __init__(self, job, rank):
        self.rank, self.backend, self.recorder = rank, job.backend, Recorder()
        self.page, self.frame, self.holds_gil = StatusPage(), IN_SCRIPT, False
        self.usage = None
        self.torch = self._torch(job)
        link = Namespace(page=self.page, warn_once=job.warnings.append)
        self.sensor = TorchSensor(link, job.timeouts)
        self.sensor.forwards.arm = lambda: None
        self.sensor.attach(self.torch)
        self.page.set_stage(events.Stage.JOINED)

    def new_group(self, name, ranks, timeout=None):
        c10d = self.torch.distributed.distributed_c10d
        timeout = timeout or c10d.default_pg_nccl_timeout
        return c10d._new_process_group_helper(len(ranks), ranks, "nccl", name, timeout=timeout)

    def inspection(self):
        waits_in, last = (None, None) if self.holds_gil else self.sensor.collectives()
        process = ProcessStacks(
            self.rank, "python", "", (ThreadStack("MainThread", (self.frame,)),)
        )
        counted = self.page.counts().collectives
        return RankInspection(
            self.rank, (process,), self.holds_gil, waits_in, last, counted, usage=self.usage
        )

    def _torch(self, job):
        # Classes of its own, since the sensor patches them.
        own_group, own_work, own_graph = (type("Own", (each,), {}) for each in (Group, Work, Graph))
        world = Namespace(pg_names={}, pg_group_ranks={})

        def new_group(group_size, ranks, backend, group_name, timeout=None):
            group = own_group(self, group_name, ranks, timeout)
            group.work_class = own_work
            world.pg_names[group] = group_name
            world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
            return group

        def dump_by_name(with_entries, only_active, backend="gloo"):
            """_dump_fr_trace_json(includeCollectives, onlyActive, backend: str = 'gloo')"""
            recorder = self.recorder if backend == "nccl2" else Recorder()
            return recorder.dump(with_entries, only_active)

        native = Namespace(ProcessGroup=own_group, Work=own_work)
        if self.backend == "nccl":
            native._dump_fr_trace_json = Recorder().dump
            native._dump_nccl_trace_json = self.recorder.dump
        else:
            native._dump_fr_trace_json, native.ProcessGroupNCCL2 = dump_by_name, own_group
            native._dump_nccl_trace_json = Recorder().dump
        lifted = timedelta(seconds=job.timeouts.collective)
        dist = Namespace(
            **vars(native),
            distributed_c10d=Namespace(
                _world=world,
                _new_process_group_helper=new_group,
                default_pg_timeout=lifted,
                default_pg_nccl_timeout=lifted,
            ),
            constants=Namespace(
                default_pg_timeout=timedelta(minutes=30),
                default_pg_nccl_timeout=timedelta(minutes=10),
            ),
            is_available=lambda: True,
            is_nccl_available=lambda: True,
            is_initialized=lambda: bool(world.pg_names),
            get_rank=lambda: self.rank,
            get_world_size=lambda: job.size,
        )
        torch = Namespace(
            __version__=job.version,
            __file__="/site-packages/torch/__init__.py",
            _C=Namespace(
                _distributed_c10d=native, _dynamo=Namespace(eval_frame=Namespace(skip_code=id))
            ),
            distributed=dist,
            cuda=Namespace(CUDAGraph=own_graph),
            compiler=Namespace(is_compiling=bool),
        )
        modules = {
            "torch": torch,
            "torch.distributed": dist,
            "torch._C._distributed_c10d": native,
            "torch.optim.optimizer": Namespace(register_optimizer_step_post_hook=id),
        }
        for name, module in modules.items():
            job.monkeypatch.setitem(sys.modules, name, module)
        return torch


class Job(Scenario):
    """An unchanged script on four ranks. At each tick, all probes look and all agents report."""

    size, tick = 4, 10

    def __init__(self, monkeypatch, backend, version=None, variables=(), **settings):
        super().__init__(nodes=self.size // WORKERS, max_restarts=1, **settings)
        self.monkeypatch, self.backend, self.warnings = monkeypatch, backend, []
        self.version, self.timeouts = version or VERSIONS[backend], rules(**settings).timeouts
        chosen = {"TORCH_DIST_USE_NCCL2": "1"} if backend == "nccl2" else {}
        monkeypatch.setattr(os, "environ", chosen | dict(variables))
        monkeypatch.setattr(private_apis, "_problems", {})
        monkeypatch.setattr(private_apis, "_listeners", [self.warnings.append])
        self.ranks = [Rank(self, rank) for rank in range(self.size)]

    def new_group(self, name="0", ranks=(0, 1, 2, 3), timeout=None):
        """Each member's view of it."""
        return [self.ranks[rank].new_group(name, list(ranks), timeout) for rank in ranks]

    def train(self, groups, steps=12):
        for _ in range(steps):
            for group in groups:
                group.collective().finish()
            self.wait(1)

    def wait(self, seconds):
        self.now += seconds
        for node in self.nodes:
            ranks = [self.ranks[rank] for rank in ranks_of(node)]
            for rank in ranks:
                if not rank.holds_gil:
                    rank.sensor.poll()
            counts = [rank.page.counts() for rank in ranks]
            groups = [(rank.page.status(), [rank.rank]) for rank in ranks]
            moves, activity = sum(c.moves for c in counts), sum(c.activity for c in counts)
            self.tell(events.Heartbeat(node, self.attempt, groups, moves, activity))
        self.tell(events.Tick())

    def inspect(self, node, command):
        self.inspections = {rank: self.ranks[rank].inspection() for rank in ranks_of(node)}
        super().inspect(node, command)
