"""The Ray process of a node that is not the head: it reads the head's job, and applies to join.

Its launcher ends it, and starts another, whenever the node's agent is gone.
Usage: member CHANNEL_FD HEAD NODE_DIR
"""

import socket
import sys
import threading
import time

from elaunch import processes
from elaunch.channel import Channel
from elaunch.helpers import clear_up_and_exit
from elaunch.joining import Charter, NotYet, Refusal, versions
from elaunch.plan import Plan
from elaunch.supervisor import embedded, trimming
from elaunch.supervisor.noticeboard import Noticeboard

_POSTING = 60.0  # how long a head may take from opening its port to posting its job


def main() -> None:
    launcher: Channel[Plan] = Channel(socket.socket(fileno=int(sys.argv[1])), Plan)
    head, node_dir = sys.argv[2:]
    processes.adopt_orphans()
    processes.wake_when_orphaned()
    processes.raise_file_limit()
    try:
        board, answer = _ask(head)
        launcher.send(answer)
        plan = launcher.receive()
        assert board
        threading.Thread(target=_apply, args=(board, head, plan, launcher), daemon=True).start()
        launcher.receive()
    except EOFError:
        clear_up_and_exit(node_dir)


def _ask(head: str) -> tuple[Noticeboard | None, Charter | Refusal | NotYet]:
    import ray

    try:
        board, deadline = Noticeboard(head), time.monotonic() + _POSTING
        while (theirs := board.versions()) is None and time.monotonic() < deadline:
            time.sleep(0.1)
        if theirs is None:
            return None, Refusal(
                f"the Ray at {head} is no head of elaunch's. To run on it, use cluster.address"
            )
        if differing := [name for name, ours in versions().items() if theirs.get(name) != ours]:
            both = [f"{n} {versions()[n]} here and {theirs.get(n)} on the head" for n in differing]
            return None, Refusal(f"{', and '.join(both)}. Install the same on every node")
        return board, board.charter()
    except ray.exceptions.AuthenticationError:
        return None, Refusal(
            f"the head at {head} does not accept this node's token. Give every node the same "
            "ELAUNCH_TOKEN; or, if that is another job's head, choose another port"
        )
    except (ray.exceptions.RayError, OSError):
        return None, NotYet("something listens on that port, but does not answer as a head")


def _apply(board: Noticeboard, head: str, plan: Plan, launcher: Channel[Plan]) -> None:
    import ray

    try:
        with trimming.idle_agents(ray.__version__):
            node = embedded.join(head, plan.node_dir, plan.address, cpus=1)
        board.apply(node.node_id, plan)
    except Exception as error:
        launcher.send(NotYet(f"Ray did not start on this node: {error}"))
    threading.Event().wait()  # Ray's processes may share the fate of the thread that started them


if __name__ == "__main__":
    main()
