"""A job outlasts a network cut that is shorter than its lease, and notices a death at once."""

import asyncio
import contextlib
import queue
import socket
import threading
import time

import pytest
from nodes import TOKEN, recorded, require_weights_of_one_rank, trains_on

from elaunch.cluster.lease import Lease, LeaseWatch, now
from elaunch.journal import status
from elaunch.protocol import entries, events
from elaunch.protocol.plan import NodeConfig
from harness import ELAUNCH, wait_for, workload
from hosts import Network


@contextlib.contextmanager
def watching(lease):
    told, loop = queue.SimpleQueue(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    watch = LeaseWatch(3, lease.endpoint, NodeConfig(), told.put)
    running = asyncio.run_coroutine_threadsafe(watch.run(lambda: told.put("blocked")), loop)
    try:
        yield told
    finally:
        running.cancel()
        wait_for(lambda: not asyncio.all_tasks(loop))
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_probes_renew_the_lease_until_the_head_is_gone():
    lease = Lease("127.0.0.1", NodeConfig())
    with watching(lease) as told:
        for _ in range(3):  # The held connection, and two probes.
            lease.last_report = reported = now()
            assert told.get(timeout=60) == events.NodeAlive(3)
        wait_for(lambda: lease._renewed >= reported)
    assert wait_for(lease.why_ended) == "the head has closed its connection"


def test_a_caller_without_the_secret_gets_no_answer():
    lease = Lease("127.0.0.1", NodeConfig())
    with socket.create_connection((lease.endpoint.address, lease.endpoint.port)) as connection:
        connection.sendall(bytes(16))
        assert connection.recv(1) == b""


class Hosts:
    def __init__(self, launcher, network):
        self.launcher, self.network = launcher, network
        self.hosts = {name: network.host(name) for name in "abc"}
        self.run_dir = self.hosts["a"].disk / "run"

    def start(self, *words, **env):
        common = ["--rdzv-endpoint=a", f"run.dir={self.network.disk}/run", "checkpoint.url=store"]
        return [
            self.launcher.run(host.command([ELAUNCH, *common, *words]), ELAUNCH_TOKEN=TOKEN, **env)
            for host in self.hosts.values()
        ]

    def cut(self, name, seconds, head):
        """Returns once the job has made steps after the cut."""
        began = time.monotonic()
        self.network.partition(self.hosts[name])
        overhead = 2 * (time.monotonic() - began)  # Healing takes as long, and both count.
        time.sleep(0.3)  # for the steps that were under way
        steps = len(head.notes("step"))
        time.sleep(max(seconds - overhead - 0.3, 0))
        assert len(head.notes("step")) <= steps + 3, "the cut did not stop the job"
        self.network.heal(self.hosts[name])
        head.until(lambda: len(head.notes("step")) > steps + 30)

    @property
    def incidents(self):
        return [each for _, each in status.read(self.run_dir).incidents]


@pytest.fixture
def hosts(launcher, tmp_path):
    with Network(tmp_path) as network:
        yield Hosts(launcher, network)


def finish(nodes):
    (nodes[0].folder / "notes/end").touch()
    for node in nodes:
        node.finish()
    require_weights_of_one_rank(nodes[0])


@pytest.mark.drill
def test_no_cut_within_the_lease_loses_a_node(hosts):
    nodes = hosts.start("--nnodes=3", workload("weighted_job"))
    trains_on(nodes[0], world=3)
    for seconds in (1, 2, 3.5, 5, 5.8):
        for name in "ca":
            hosts.cut(name, seconds, nodes[0])
    finish(nodes)
    assert (hosts.incidents, len(recorded(hosts.run_dir, entries.AttemptStarted))) == ([], 1)


@pytest.mark.drill
def test_a_job_with_no_restart_outlasts_a_long_cut(hosts):
    nodes = hosts.start("--nnodes=3", "restart.max=0", workload("weighted_job"))
    trains_on(nodes[0], world=3)
    hosts.cut("c", 90, nodes[0])
    finish(nodes)
    assert not hosts.incidents
    assert "c has been silent for 8 s" in nodes[0].output
    assert "c answers again" in nodes[0].output


@pytest.mark.drill
def test_a_firewall_that_refuses_is_not_taken_for_a_death(hosts):
    nodes = hosts.start("--nnodes=3", workload("weighted_job"))
    trains_on(nodes[0], world=3)
    chain = "chain input { type filter hook input priority 0; tcp flags syn reject; meta l4proto"
    hosts.hosts["c"].run("nft", f"table ip wall {{ {chain} tcp iif eth0 drop; }}; }}")
    time.sleep(4)
    hosts.hosts["c"].run("nft", "delete table ip wall")
    trains_on(nodes[0], world=3, steps=30)
    finish(nodes)
    assert not hosts.incidents


@pytest.mark.drill
def test_a_node_whose_processes_are_gone_is_not_waited_for(hosts):
    words = ("--nnodes=2:3", "nodes.gather=2m", "nodes.silence=10m", workload("weighted_job"))
    nodes = hosts.start(*words)
    trains_on(nodes[0], world=3)
    hosts.hosts["c"].kill_all()
    killed = time.monotonic()
    nodes[0].until(lambda: hosts.incidents)
    print(f"noticed after {time.monotonic() - killed:.2f} s")
    trains_on(nodes[0], world=2)
    hosts.hosts["a"].kill_all()
    nodes[1].until(lambda: "the head has closed its connection" in nodes[1].output)
    assert [each.kind for each in hosts.incidents] == ["node-lost"]
