"""The process that writes snapshots out as checkpoints, and the keeper's handle on it.

It is a process of its own because it needs the script's environment, where the agent has Ray's,
and because a write to a sick store can be ended only by a kill. Usage: scribe CHANNEL_FD
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable

from elaunch import processes
from elaunch.channel import Channel
from elaunch.events import Message
from elaunch.plan import Run
from elaunch.text import encodable, format_duration, redact
from elaunch.worker.keeper_messages import Surroundings


class Write(Message, frozen=True):
    """Comes with the slot's descriptor."""

    run: Run
    index_size: int


class CommitAs(Message, frozen=True):
    """The attempt that took the snapshot may be over, and its claim on the store superseded."""

    attempt: int


class AwaitsCommit(Message, frozen=True):
    pass


class Done(Message, frozen=True):
    size: int | None  # None: it failed
    text: str | None = None


class Scribe:
    """For one thread, which must outlive the process."""

    def __init__(self, run: Run, attempt: Callable[[], int]) -> None:
        self._run, self._attempt = run, attempt
        self._running: tuple[subprocess.Popen[bytes], Channel[AwaitsCommit | Done]] | None = None

    def write(self, descriptor: int, index_size: int, surroundings: Surroundings) -> Done:
        try:
            done = self._converse(descriptor, index_size, surroundings)
        except OSError as error:
            done = Done(None, f"the writer cannot start: {error}")
        except EOFError:
            done = Done(None, "the writer died")
        if done.size is None and self._running:
            # The next one gets the script's environment as it is by then.
            process, channel = self._running
            process.kill()
            process.wait()
            channel.close()
            self._running = None
        return done

    def _converse(self, descriptor: int, index_size: int, surroundings: Surroundings) -> Done:
        self._running = self._running or _start(surroundings)
        channel, limit = self._running[1], self._run.timeouts.checkpoint
        channel.send(Write(self._run, index_size), [descriptor])
        while channel.is_readable(limit):
            if isinstance(reply := channel.receive(), Done):
                return reply
            channel.send(CommitAs(self._attempt()))
        return Done(None, f"it took over {format_duration(limit)} (timeouts.checkpoint)")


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
    keeper: Channel[Write | CommitAs] = Channel(
        socket.socket(fileno=int(sys.argv[1])), Write | CommitAs
    )

    def attempt() -> int:
        keeper.send(AwaitsCommit())
        answer = keeper.receive()
        assert isinstance(answer, CommitAs)
        return answer.attempt

    storer = None
    with contextlib.suppress(EOFError):
        while isinstance(write := keeper.receive(), Write):
            (descriptor,), settings = keeper.take_descriptors(1), write.run.checkpoints
            try:
                storer = storer or Storer(settings.url, Keep.of(settings), attempt)
                size, text = storer.store(descriptor, write.index_size)
            except Exception as error:  # the ranks try again, and know what to make of it
                size, text = None, str(error) or repr(error)
            os.close(descriptor)
            keeper.send(Done(size, text and redact(encodable(text))))


if __name__ == "__main__":
    main()
