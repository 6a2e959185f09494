"""A node's standby ranks, from their start until they are promoted or dead.

Nothing that they print or report leaves the agent before their promotion.
"""

import collections
import functools
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from elaunch.agent import inspection
from elaunch.agent.output import OutputRouter
from elaunch.agent.standby_monitor import NodeResources, StandbyMonitor
from elaunch.agent.worker_group import WorkerGroup
from elaunch.agent.worker_starter import WorkerStarter
from elaunch.forkserver import server
from elaunch.protocol import commands, events, stacks
from elaunch.protocol.diagnostics import RankInspection
from elaunch.protocol.events import AgentEvent, DropCause, Output, RankMessage
from elaunch.protocol.exit_codes import describe_exit
from elaunch.system import memory, priority, processes, run_folder
from elaunch.system.event_loop import EventLoop
from elaunch.system.file_queue import AppendLog, FileWrite, ReplaceFile, gap_line

_HELD_BYTES = 4 << 20
_CHECK_TIMEOUT = 2.0  # A stalled file system may keep a rank from checking its files.


class _HeldOutput:
    """Holds back the output for the console and the logs. Past a limit, the rest is dropped."""

    def __init__(self, show: Callable[[Output], None], write: Callable[[FileWrite], None]) -> None:
        self._show, self._write = show, write
        self._held: list[Output | FileWrite] | None = []
        self._size = 0
        self._gaps: collections.Counter[tuple[str, int]] = collections.Counter()

    def put(self, item: Output | FileWrite) -> None:
        if self._held is None:
            self._show(item) if isinstance(item, Output) else self._write(item)
            return
        self._size += len(item.data) if isinstance(item, Output | AppendLog) else 0
        if self._size <= _HELD_BYTES or not isinstance(item, Output | AppendLog):
            self._held.append(item)
        elif isinstance(item, AppendLog):
            self._gaps[item.path, item.max_size] += len(item.data)

    def release(self) -> None:
        held, self._held = self._held or [], None
        for item in held:
            self.put(item)
        for (path, max_size), size in self._gaps.items():
            self.put(AppendLog(path, gap_line(size, "it was printed by a standby"), max_size))

    def written_to(self, path: Path) -> bytes:
        appends = (it for it in self._held or () if isinstance(it, AppendLog))
        return b"".join(it.data for it in appends if it.path == str(path))


class StandbyGroup:
    """Only the agent's loop calls its public methods."""

    def __init__(
        self,
        node: int,
        prepare: commands.PrepareStandby,
        resources: NodeResources,
        loop: EventLoop,
        fork_server: Callable[[server.AgentRequest], None],
        running: WorkerGroup,
        emit: Callable[[AgentEvent], None],
        show: Callable[[Output], None],
        write_file: Callable[[FileWrite], None],
    ) -> None:
        self.attempt, plan = prepare.start.attempt, resources.plan
        self.is_dropped = False
        self.messages: list[tuple[int, RankMessage]] = []  # by rank, for after the promotion
        self.spawned: list[server.Spawned] = []
        self._node, self._plan, self._loop, self._emit = node, plan, loop, emit
        self._fork_server, self._write_file = fork_server, write_file
        self._output = _HeldOutput(show, write_file)
        router = OutputRouter(plan, prepare.start, self._output.put, self._output.put)
        self.starter = WorkerStarter(plan, prepare.start, loop, router, prepare.limits)
        self._workers = self.starter.workers
        self._waiting: set[int] = set()  # the ranks that are ready, and whose files are unchanged
        self._reported = ""
        self._check: tuple[float, Callable[[], None]] | None = None  # a deadline and a callback
        self._is_checking = False
        self._monitor = StandbyMonitor(
            resources,
            prepare.limits.uses_devices and running.set_up_bytes > 0,
            lambda: running.pids,
            lambda cause, reason: loop.call_soon(lambda: self._drop_unless_promoted(cause, reason)),
        )
        self._is_promoted = False

    @property
    def is_ready(self) -> bool:
        return not self.is_dropped and len(self._waiting) == self._plan.workers.per_node

    def watch(self, rank: int) -> None:
        worker = self._workers[rank]
        self._loop.add_reader(worker.channel.fileno(), functools.partial(self._read_messages, rank))

    def tick(self) -> None:
        if self._check and time.monotonic() > self._check[0]:
            self.drop("failed", "it could not check in time whether its files have changed")
        self._report()

    def check_files(self) -> None:
        """The running attempt is ending. Have a ready standby check its files, or drop it."""
        if not self.is_ready:
            self.drop("ended", "")
            return
        self._waiting.clear()
        self._is_checking = True
        for worker in self._workers.values():
            worker.channel.send(commands.CheckFiles())
        priority.restore(self._monitor.pids)
        for pid in self._monitor.pids:
            for each in (pid, *processes.descendants_of(pid)):
                memory.set_oom_score(each, like=next(iter(processes.ancestors_of(pid)), 1))

    def after_check(self, call: Callable[[], None]) -> None:
        """Run `call` once the standby's files are known to be unchanged, or it has been dropped."""
        if self._is_checking:
            self._check = time.monotonic() + _CHECK_TIMEOUT, call
        else:
            call()

    def promote(self) -> None:
        """Release the ranks to a `WorkerGroup`. They still wait for their `Promotion`."""
        self._is_promoted = True
        self._monitor.stop()
        self._output.release()
        for worker in self._workers.values():
            self._loop.remove_reader(worker.channel.fileno())
            worker.page.promote()

    def drop(self, cause: DropCause, reason: str) -> None:
        if not self.is_dropped:
            self._emit(events.StandbyDropped(self._node, self.attempt, cause, reason))
            self.kill()

    def kill(self) -> None:
        if not self.is_dropped:
            self.is_dropped = True
            self._monitor.stop()
            self._fork_server(server.KillStandby())
            self._end_check()

    def log_stacks_and_kill(self) -> None:
        def finish(found: list[RankInspection]) -> None:
            if not self.is_dropped:
                for each in found:
                    text = "".join(f"{paragraph}\n" for paragraph in stacks.grouped([each]))
                    self._write_log(each.rank, text.encode(errors="replace"))
                self.kill()

        if self.is_dropped:
            return
        self._monitor.stop_throttling()
        stuck = {rank: it for rank, it in self._workers.items() if rank not in self._waiting}
        inspection.begin(
            stuck, False, (), lambda found: self._loop.call_soon(lambda: finish(found))
        )

    def close(self) -> None:
        """Call this when every process is dead."""
        self.starter.close()

    # The fork server's replies

    def on_spawned(self, reply: server.Spawned) -> None:
        self._workers[reply.rank].pid = reply.pid
        self.spawned.append(reply)
        self._monitor.pids += (reply.pid,)
        priority.lower([reply.pid])
        memory.set_oom_score(reply.pid, like=None)

    def on_reaped(self, reply: server.Reaped) -> None:
        self._read_messages(reply.rank)
        if -reply.code in self._plan.run.signals:
            self.drop("ended", "")  # A scheduler has signalled every process of the job.
        else:
            self._fail(reply.rank, describe_exit(reply.code))

    # The ranks' messages

    def _read_messages(self, rank: int) -> bool:
        channel = self._workers[rank].channel
        for message in channel.available():
            match message:
                case events.StandbyWaiting():
                    self._waiting.add(rank)
                case events.StandbyRefusal():
                    self.drop("stale" if message.is_stale else "refused", message.reason)
                case events.ExceptionReport():
                    self._fail(rank, f"raised {message.summary}", message.traceback)
                case _:
                    self.messages.append((rank, message))
        if self.is_ready:
            self._monitor.stop_throttling()
            self._end_check()
            self._report()
        return not channel.closed

    def _fail(self, rank: int, how: str, traceback: str = "") -> None:
        if self.is_dropped:
            return
        path = self._write_log(rank, traceback.encode(), unless_printed=b"Traceback")
        self.drop("failed", f"its rank {rank} {how.splitlines()[0]}; see {path}")

    def _write_log(self, rank: int, ending: bytes, unless_printed: bytes | None = None) -> Path:
        worker = self._workers[rank]
        worker.drain_pipes()
        worker.log.flush()
        path = run_folder.standby_log_of(Path(self._plan.run.dir), rank)
        output = self._output.written_to(worker.log.path)
        if not (unless_printed and unless_printed in output):
            output += ending
        self._write_file(ReplaceFile(str(path), output))
        return path

    def _drop_unless_promoted(self, cause: DropCause, reason: str) -> None:
        if not self._is_promoted:
            self.drop(cause, reason)

    def _end_check(self) -> None:
        check, self._check, self._is_checking = self._check, None, False
        if check:
            check[1]()

    def _report(self) -> None:
        if self.is_dropped or self._reported == "ready":
            return
        report = events.StandbyReport(self._node, self.attempt, "working")
        if self.is_ready or not self._monitor.is_working:
            report = replace(report, state="ready" if self.is_ready else "idle")
        if report.state != self._reported:
            self._reported = report.state
            self._emit(report)
