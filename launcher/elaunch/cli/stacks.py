"""`elaunch stacks RUN_DIR [--native]`."""

import argparse
import socket

from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import Stacks, StacksRequested
from elaunch.protocol.text import format_duration, printable
from elaunch.report import source
from elaunch.system.channel import Channel

_ANSWER_TIMEOUT = 300.0


def main(words: list[str]) -> int:
    about = "Show the stacks of a live run's ranks and their children. Equal stacks are merged."
    parser = argparse.ArgumentParser("elaunch stacks", description=about)
    parser.add_argument("run_dir", metavar="RUN_DIR", help="such as runs/librispeech")
    parser.add_argument(
        "--native", action="store_true", help="add C and C++ frames; it pauses each process briefly"
    )
    arguments = parser.parse_args(words)
    with source.opened(arguments.run_dir) as run:
        found = run.status()
    if found.state != "running" or not (found.launch and found.launch.control):
        raise UsageError(
            f"the run in {arguments.run_dir} is {found.state}, so there are no stacks to read; "
            f"`elaunch why {arguments.run_dir}` shows those of an incident"
        )
    try:
        launcher: Channel[Stacks] = Channel.connect(found.launch.control, Stacks)
        launcher.send(StacksRequested(arguments.native))
        if not launcher.is_readable(_ANSWER_TIMEOUT):
            raise UsageError(f"the launcher did not answer in {format_duration(_ANSWER_TIMEOUT)}")
        print(printable(launcher.receive().text))
    except (FileNotFoundError, PermissionError, ConnectionError) as error:
        host = found.launch.host
        where = "as its user, in its container" if host == socket.gethostname() else f"on {host}"
        raise UsageError(
            f"cannot reach the launcher ({error.strerror}); run this {where}"
        ) from None
    except EOFError:
        raise UsageError("the run ended before its stacks were read") from None
    return 0
