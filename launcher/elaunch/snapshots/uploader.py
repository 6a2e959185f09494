"""The process that writes snapshots out as checkpoints, and the keeper's handle on it.

It is a process of its own because it needs the script's environment, where the agent has Ray's,
and because a write to a sick store can be ended only by a kill. Usage: scribe CHANNEL_FD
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
from elaunch.protocol.text import encodable, format_duration
from elaunch.snapshots.messages import RankEnvironment
from elaunch.system import processes
from elaunch.system.channel import Channel
from elaunch.system.redaction import redact

if TYPE_CHECKING:
    from elaunch.snapshots.storing import SnapshotWriter


class WriteFiles(Message, frozen=True):
    """Comes with a descriptor for each image."""

    index_sizes: list[int]
    turn: tuple[int, int]
    tries: int


class UploadTask(Message, frozen=True):
    settings: CheckpointConfig
    work: WriteFiles | Commit


class CommitAs(Message, frozen=True):
    """The attempt that took the snapshot may be over, and its claim on the store superseded."""

    attempt: int


class AwaitsCommit(Message, frozen=True):
    pass


class UploadResult(Message, frozen=True):
    failure: str | None = None
    catalogs: tuple[bytes, ...] = ()  # after a write
    size: int = 0  # after a commit
    warning: str | None = None


class Uploader:
    """For one thread, which must outlive the process."""

    def __init__(self, run: RunConfig, attempt: Callable[[], int]) -> None:
        self.surroundings = RankEnvironment({}, b"/")
        self._run, self._attempt = run, attempt
        self._running: (
            tuple[subprocess.Popen[bytes], Channel[AwaitsCommit | UploadResult]] | None
        ) = None

    def do(self, work: WriteFiles | Commit, descriptors: Sequence[int] = ()) -> UploadResult:
        try:
            done = self._converse(UploadTask(self._run.checkpoint, work), descriptors)
        except OSError as error:
            done = UploadResult(f"the writer cannot start: {error}")
        except EOFError:
            done = UploadResult("the writer died")
        if done.failure and self._running:
            # The next one gets the script's environment as it is by then.
            process, channel = self._running
            process.kill()
            process.wait()
            channel.close()
            self._running = None
        return done

    def _converse(self, task: UploadTask, descriptors: Sequence[int]) -> UploadResult:
        self._running = self._running or _start(self.surroundings)
        channel, limit = self._running[1], self._run.timeouts.checkpoint
        channel.send(task, descriptors)
        while channel.is_readable(limit):
            if isinstance(reply := channel.receive(), UploadResult):
                return reply
            channel.send(CommitAs(self._attempt()))
        return UploadResult(f"it took over {format_duration(limit)} (timeouts.checkpoint)")


def _start(
    surroundings: RankEnvironment,
) -> tuple[subprocess.Popen[bytes], Channel[AwaitsCommit | UploadResult]]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*processes.python_command(__name__), str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=surroundings.environment | {b"OMP_NUM_THREADS": b"1"},
            cwd=surroundings.folder,
            stdin=subprocess.DEVNULL,
        )
    return process, Channel(ours, AwaitsCommit | UploadResult)


def main() -> None:
    from elaunch.checkpoint.pruning import RetentionPolicy
    from elaunch.snapshots.storing import SnapshotWriter

    processes.die_with_parent()
    snapshot_server: Channel[UploadTask | CommitAs] = Channel(
        socket.socket(fileno=int(sys.argv[1])), UploadTask | CommitAs
    )

    def attempt() -> int:
        snapshot_server.send(AwaitsCommit())
        answer = snapshot_server.receive()
        assert isinstance(answer, CommitAs)
        return answer.attempt

    storer = None
    with contextlib.suppress(EOFError):
        while isinstance(task := snapshot_server.receive(), UploadTask):
            work = task.work
            descriptors = snapshot_server.take_descriptors(len(getattr(work, "index_sizes", ())))
            try:
                storer = storer or SnapshotWriter(
                    task.settings.url, RetentionPolicy.of(task.settings), attempt
                )
                done = _carry_out(storer, work, descriptors)
            except Exception as error:  # the ranks try again, and know what to make of it
                done = UploadResult(redact(encodable(str(error) or repr(error))))
            for descriptor in descriptors:
                os.close(descriptor)
            snapshot_server.send(done)


def _carry_out(
    storer: "SnapshotWriter", work: WriteFiles | Commit, descriptors: list[int]
) -> UploadResult:
    from elaunch.snapshots.image import open_image

    if isinstance(work, Commit):
        size, warning = storer.commit(work.catalogs, work.tries)
        return UploadResult(size=size, warning=warning and redact(encodable(warning)))
    images = map(open_image, descriptors, work.index_sizes)
    return UploadResult(
        catalogs=tuple(c for it in images for c in storer.upload(it, work.turn, work.tries))
    )


if __name__ == "__main__":
    main()
