"""A follower's Ray process: it reads the head's job, starts a Ray node, and asks to join.

Whenever the node's agent is gone, the launcher kills this process and starts another.

Usage: python -m elaunch.cluster.join CHANNEL_FD HEAD NODE_DIR
"""

import socket
import sys
import threading
import time

from elaunch.cluster import embedded, private_apis
from elaunch.cluster.join_store import JoinStore, versions
from elaunch.protocol.joining import JobSpec, JoinPostponed, JoinRefused
from elaunch.protocol.plan import LaunchPlan
from elaunch.system import processes
from elaunch.system.channel import Channel
from elaunch.system.helper_processes import clean_up_and_exit

_PUBLISH_TIMEOUT = 60.0  # how long a head may take from opening its port to publishing its job


def main() -> None:
    launcher: Channel[LaunchPlan] = Channel(socket.socket(fileno=int(sys.argv[1])), LaunchPlan)
    head, node_dir = sys.argv[2:]
    processes.adopt_orphans()
    processes.wake_when_orphaned()
    processes.raise_file_limit()
    try:
        store, answer = _read_job(head)
        launcher.send(answer)
        plan = launcher.receive()
        assert store
        threading.Thread(target=_join, args=(store, head, plan, launcher), daemon=True).start()
        launcher.receive()
    except EOFError:
        clean_up_and_exit(node_dir)


def _read_job(head: str) -> tuple[JoinStore | None, JobSpec | JoinRefused | JoinPostponed]:
    import ray

    try:
        store, deadline = JoinStore(head), time.monotonic() + _PUBLISH_TIMEOUT
        while (theirs := store.versions()) is None and time.monotonic() < deadline:
            time.sleep(0.1)
        if theirs is None:
            return None, JoinRefused(
                f"the Ray at {head} is not an elaunch head. To run on it, use cluster.address"
            )
        if differing := [name for name, ours in versions().items() if theirs.get(name) != ours]:
            both = [f"{n} {versions()[n]} here and {theirs.get(n)} on the head" for n in differing]
            return None, JoinRefused(f"{', and '.join(both)}. Install the same on every node")
        return store, store.job_spec()
    except ray.exceptions.AuthenticationError:
        return None, JoinRefused(
            f"the head at {head} does not accept this node's token. Give every node the same "
            "ELAUNCH_TOKEN; or, if that is another job's head, choose another port"
        )
    except (ray.exceptions.RayError, OSError):
        return None, JoinPostponed("something listens on that port, but does not answer as a head")


def _join(store: JoinStore, head: str, plan: LaunchPlan, launcher: Channel[LaunchPlan]) -> None:
    import ray

    try:
        with private_apis.stub_ray_agents(ray.__version__):
            node = embedded.join(head, plan.node_dir, plan.address, cpus=1)
        store.request_join(node.node_id, plan)
    except Exception as error:
        launcher.send(JoinPostponed(f"Ray did not start on this node: {error}"))
    threading.Event().wait()  # Ray's processes may die with the thread that started them


if __name__ == "__main__":
    main()
