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

from elaunch import processes
from elaunch.channel import Channel
from elaunch.commands import Commit
from elaunch.events import Message
from elaunch.plan import Checkpoints, Run
from elaunch.redaction import redact
from elaunch.text import encodable, format_duration
from elaunch.worker.keeper_messages import Surroundings

if TYPE_CHECKING:
    from elaunch.checkpoint.snapshot.storing import Storer


class Write(Message, frozen=True):
    """Comes with a descriptor for each image."""

    index_sizes: list[int]
    turn: tuple[int, int]
    tries: int


class Task(Message, frozen=True):
    settings: Checkpoints
    work: Write | Commit


class CommitAs(Message, frozen=True):
    """The attempt that took the snapshot may be over, and its claim on the store superseded."""

    attempt: int


class AwaitsCommit(Message, frozen=True):
    pass


class Done(Message, frozen=True):
    failure: str | None = None
    catalogs: tuple[bytes, ...] = ()  # after a write
    size: int = 0  # after a commit
    warning: str | None = None


class Scribe:
    """For one thread, which must outlive the process."""

    def __init__(self, run: Run, attempt: Callable[[], int]) -> None:
        self.surroundings = Surroundings({}, b"/")
        self._run, self._attempt = run, attempt
        self._running: tuple[subprocess.Popen[bytes], Channel[AwaitsCommit | Done]] | None = None

    def do(self, work: Write | Commit, descriptors: Sequence[int] = ()) -> Done:
        try:
            done = self._converse(Task(self._run.checkpoints, work), descriptors)
        except OSError as error:
            done = Done(f"the writer cannot start: {error}")
        except EOFError:
            done = Done("the writer died")
        if done.failure and self._running:
            # The next one gets the script's environment as it is by then.
            process, channel = self._running
            process.kill()
            process.wait()
            channel.close()
            self._running = None
        return done

    def _converse(self, task: Task, descriptors: Sequence[int]) -> Done:
        self._running = self._running or _start(self.surroundings)
        channel, limit = self._running[1], self._run.timeouts.checkpoint
        channel.send(task, descriptors)
        while channel.is_readable(limit):
            if isinstance(reply := channel.receive(), Done):
                return reply
            channel.send(CommitAs(self._attempt()))
        return Done(f"it took over {format_duration(limit)} (timeouts.checkpoint)")


def _start(
    surroundings: Surroundings,
) -> tuple[subprocess.Popen[bytes], Channel[AwaitsCommit | Done]]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*processes.python_command(__name__), str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=surroundings.environment | {b"OMP_NUM_THREADS": b"1"},
            cwd=surroundings.folder,
            stdin=subprocess.DEVNULL,
        )
    return process, Channel(ours, AwaitsCommit | Done)


def main() -> None:
    from elaunch.checkpoint.pruning import Keep
    from elaunch.checkpoint.snapshot.storing import Storer

    processes.die_with_parent()
    keeper: Channel[Task | CommitAs] = Channel(
        socket.socket(fileno=int(sys.argv[1])), Task | CommitAs
    )

    def attempt() -> int:
        keeper.send(AwaitsCommit())
        answer = keeper.receive()
        assert isinstance(answer, CommitAs)
        return answer.attempt

    storer = None
    with contextlib.suppress(EOFError):
        while isinstance(task := keeper.receive(), Task):
            work = task.work
            descriptors = keeper.take_descriptors(len(getattr(work, "index_sizes", ())))
            try:
                storer = storer or Storer(task.settings.url, Keep.of(task.settings), attempt)
                done = _carry_out(storer, work, descriptors)
            except Exception as error:  # the ranks try again, and know what to make of it
                done = Done(redact(encodable(str(error) or repr(error))))
            for descriptor in descriptors:
                os.close(descriptor)
            keeper.send(done)


def _carry_out(storer: "Storer", work: Write | Commit, descriptors: list[int]) -> Done:
    from elaunch.checkpoint.snapshot.image import open_image

    if isinstance(work, Commit):
        size, warning = storer.commit(work.catalogs, work.tries)
        return Done(size=size, warning=warning and redact(encodable(warning)))
    images = map(open_image, descriptors, work.index_sizes)
    return Done(
        catalogs=tuple(c for it in images for c in storer.upload(it, work.turn, work.tries))
    )


if __name__ == "__main__":
    main()
