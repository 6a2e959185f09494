"""The uploader, a process that stores snapshots as checkpoints, and the server's handle on it.

The uploader is a separate process for two reasons. It needs the script's environment, while the
agent has Ray's. And only a kill can end a write to a store that does not respond.

Usage: python -m elaunch.snapshots.uploader CHANNEL_FD FOLDER
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from elaunch.protocol.commands import Commit
from elaunch.protocol.events import Message
from elaunch.protocol.plan import CheckpointConfig, RunConfig
from elaunch.protocol.text import encodable, format_duration, format_size
from elaunch.snapshots.messages import RankEnvironment
from elaunch.system import memory, processes
from elaunch.system.channel import Channel
from elaunch.system.redaction import redact

if TYPE_CHECKING:
    from elaunch.snapshots.storing import SnapshotWriter

_ROOM_TO_START = 96 << 20  # The process takes about 60 MiB, which could be the last of a cgroup's.


class WriteFiles(Message, frozen=True):
    """Write the files of some images. The message carries a file descriptor for each."""

    index_sizes: list[int]
    share: tuple[int, int]
    tries: int


class UploadTask(Message, frozen=True):
    settings: CheckpointConfig
    generation: int
    work: WriteFiles | Commit


class CurrentAttempt(Message, frozen=True):
    """The run's current attempt. The attempt that took the snapshot may have lost its claim."""

    attempt: int


class AttemptQuery(Message, frozen=True):
    """The uploader is about to commit. The reply is `CurrentAttempt`."""


class UploadResult(Message, frozen=True):
    failure: str | None = None
    catalogs: tuple[bytes, ...] = ()  # after a write
    size: int = 0  # after a commit
    warning: str | None = None


class Uploader:
    """Starts the process when needed. Use it from one thread, whose end kills the process."""

    def __init__(self, run: RunConfig, attempt: Callable[[], int]) -> None:
        self.rank_environment = RankEnvironment({}, b"/")
        self._run, self._attempt = run, attempt
        self._running: (
            tuple[subprocess.Popen[bytes], Channel[AttemptQuery | UploadResult]] | None
        ) = None

    def run(self, work: WriteFiles | Commit, descriptors: Sequence[int] = ()) -> UploadResult:
        try:
            task = UploadTask(self._run.checkpoint, self._run.generation, work)
            result = self._request(task, descriptors)
        except OSError as error:
            result = UploadResult(f"the uploader cannot start: {error}")
        except EOFError:
            result = UploadResult("the uploader died")
        if result.failure and self._running:
            # The next uploader gets the script's latest environment, and so fresh credentials.
            process, channel = self._running
            process.kill()
            process.wait()
            channel.close()
            self._running = None
        return result

    def _request(self, task: UploadTask, descriptors: Sequence[int]) -> UploadResult:
        if not self._running and (free := memory.headroom().free) < _ROOM_TO_START:
            left = format_size(max(0, free))
            return UploadResult(f"the uploader cannot start: only {left} of memory is free")
        self._running = self._running or _start(self.rank_environment)
        channel, limit = self._running[1], self._run.timeouts.checkpoint
        channel.send(task, descriptors)
        while channel.is_readable(limit):
            if isinstance(reply := channel.receive(), UploadResult):
                return reply
            channel.send(CurrentAttempt(self._attempt()))
        return UploadResult(f"it took over {format_duration(limit)} (timeouts.checkpoint)")


def _start(
    rank: RankEnvironment,
) -> tuple[subprocess.Popen[bytes], Channel[AttemptQuery | UploadResult]]:
    # The process enters the folder itself. If that blocked before its `exec`, it would keep the
    # agent's sockets open, and the agent's exit would go unnoticed.
    environment = rank.environment | {b"OMP_NUM_THREADS": b"1"}
    if search_path := environment.get(b"PYTHONPATH"):
        entries = (os.path.join(rank.folder, each) for each in search_path.split(b":"))
        environment[b"PYTHONPATH"] = b":".join(entries)
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*processes.python_command(__name__), str(theirs.fileno()), rank.folder],
            pass_fds=[theirs.fileno()],
            env=environment,
            stdin=subprocess.DEVNULL,
        )
    return process, Channel(ours, AttemptQuery | UploadResult)


def main() -> None:
    from elaunch.checkpoint.pruning import RetentionPolicy
    from elaunch.snapshots.storing import SnapshotWriter

    processes.die_with_parent()
    with contextlib.suppress(FileNotFoundError):  # the script has removed its folder
        os.chdir(sys.argv[2])
    snapshot_server: Channel[UploadTask | CurrentAttempt] = Channel(
        socket.socket(fileno=int(sys.argv[1])), UploadTask | CurrentAttempt
    )

    def attempt() -> int:
        snapshot_server.send(AttemptQuery())
        answer = snapshot_server.receive()
        assert isinstance(answer, CurrentAttempt)
        return answer.attempt

    writer = None
    with contextlib.suppress(EOFError):
        while isinstance(task := snapshot_server.receive(), UploadTask):
            work = task.work
            descriptors = snapshot_server.take_descriptors(len(getattr(work, "index_sizes", ())))
            try:
                settings, keep = task.settings, RetentionPolicy.of(task.settings)
                writer = writer or SnapshotWriter(
                    settings.url, keep, attempt, settings.streams, task.generation
                )
                result = _run_task(writer, work, descriptors)
            except Exception as error:  # a direct save follows, and classifies the error
                result = UploadResult(redact(encodable(str(error) or repr(error))))
            for descriptor in descriptors:
                os.close(descriptor)
            snapshot_server.send(result)


def _run_task(
    writer: "SnapshotWriter", work: WriteFiles | Commit, descriptors: list[int]
) -> UploadResult:
    from elaunch.snapshots.image import open_image

    if isinstance(work, Commit):
        size, warning = writer.commit(work.catalogs, work.tries)
        return UploadResult(size=size, warning=_shown(warning, writer.take_warning()))
    images = map(open_image, descriptors, work.index_sizes)
    catalogs = tuple(c for it in images for c in writer.upload(it, work.share, work.tries))
    return UploadResult(catalogs=catalogs, warning=_shown(writer.take_warning()))


def _shown(*warnings: str | None) -> str | None:
    return redact(encodable("; ".join(filter(None, warnings)))) or None


if __name__ == "__main__":
    main()
