"""Drills on hosts made of network namespaces, each with its own disk, and with S3 for storage."""

import time

import pytest
from nodes import (
    TOKEN,
    recorded,
    require_weights_of_one_rank,
    resumptions,
    snapshot_past,
    trains_on,
)

from elaunch.journal import status
from elaunch.protocol import entries
from harness import ELAUNCH, Launcher, workload
from hosts import Network
from seaweed import Server

STEPS = 500


class Site:
    def __init__(self, launcher, network):
        self.launcher, self.network = launcher, network
        self.hosts = {name: network.host(name) for name in ("a", "b", "c", "d", "store")}
        self.server = Server(self.hosts["store"].disk, self.hosts["store"])
        self.words, self.variables = [], {}

    def start(self, name, *settings):
        words = ["--rdzv-endpoint=head", "checkpoint.url=s3://bucket/job", *settings, *self.words]
        command = self.hosts[name].command([ELAUNCH, f"run.dir={self.network.disk}/run", *words])
        variables = self.server.variables | self.variables
        return self.launcher.run(command, ELAUNCH_TOKEN=TOKEN, OMP_NUM_THREADS=1, **variables)

    def cut_off(self, name):
        """Cut a node off from the other nodes, but not from the store."""
        others = [host for each, host in self.hosts.items() if each not in (name, "store")]
        self.network.partition(self.hosts[name], others)

    def run_dir(self, name):
        return self.hosts[name].disk / "run"

    def incidents(self, name):
        return status.read(self.run_dir(name)).incidents

    def seconds_to_notice(self, head, name, harm):
        before, began = len(self.incidents(name)), time.time()
        harm()
        when, incident = head.until(lambda: self.incidents(name)[before:])[0]
        assert incident.kind == "node-lost"
        return round(when - began, 2)


@pytest.fixture
def site(launcher, tmp_path):
    with Network(tmp_path) as network:
        made = Site(launcher, network)
        made.server.start()
        yield made


def latest_step(run):
    return max([0, *(note["step"] for note in run.notes("step")[-9:])])


@pytest.mark.drill
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("job", ["torch_job", "jax_job"])
def test_three_hosts_end_with_the_same_bits_whatever_happens_to_them(site, job):
    site.words = ["--nnodes=3", "checkpoint.every=100", workload(job), STEPS]
    site.variables, figures = {"PACE": 0.05, "RANK_FAULTS": "wait 0 3"}, {}
    nodes = {name: site.start(name) for name in "abc"}
    for node in nodes.values():
        node.until(lambda node=node: "the name head does not resolve" in node.output)
    site.network.resolve("head", site.hosts["a"])
    head, run_dir = nodes["a"], site.run_dir("a")

    def goes_on(resumed):
        head.until(lambda: len(recorded(run_dir, entries.Resumed)) == resumed)
        snapshot_past(head, run_dir, latest_step(head) + 5)

    # A spare takes the place of a node that loses its power.
    head.until(lambda: head.notes("step"))
    nodes["d"] = site.start("d")
    head.until(lambda: "d is not used: it is a spare" in head.output)
    (head.folder / "notes/go").touch()  # otherwise the job might end before the spare joins
    goes_on(0)
    figures["power cut"] = site.seconds_to_notice(head, "a", site.hosts["b"].power_off)
    goes_on(1)

    # With no spare the job waits, and the node that is cut off stops its ranks.
    ranks = {note["pid"] for note in head.notes("step")[-9:]}
    (on_c,) = ranks & set(site.hosts["c"].pids())
    figures["partition"] = site.seconds_to_notice(head, "a", lambda: site.cut_off("c"))
    assert on_c not in site.hosts["c"].pids()
    head.until(lambda: "waiting for 1 more node (2 of at least 3 here)" in head.output)
    site.network.heal(site.hosts["c"])
    goes_on(2)
    assert "out of touch with the head" in nodes["c"].output
    # The node has kept its snapshots. It needs its peers only if they have a newer one.
    first, second = resumptions(run_dir)
    assert first == "peers"
    assert second in ("memory", "peers")
    for when, resumed in zip(figures.copy(), recorded(run_dir, entries.Resumed), strict=True):
        figures[f"steps lost to the {when}"] = resumed.steps_lost
    figures["to resume on the spare"] = recorded(run_dir, entries.Resumed)[0].seconds

    # The head is replaced by another host, with an empty disk.
    head.until(lambda: recorded(run_dir, entries.CheckpointStored))
    site.hosts["a"].power_off()
    site.hosts["b"].power_on()
    site.network.resolve("head", site.hosts["b"])
    nodes["b"] = site.start("b", f"run.dir={site.network.disk}/new")
    for name in "bcd":
        nodes[name].finish()
    # The new head adopts the mirrored journal, whose last seconds may be lost in the power cut.
    *earlier, last = resumptions(site.hosts["b"].disk / "new")
    assert earlier in ([first, second], [first])
    assert last in ("peers", "store")  # The checkpoint may be newer than the head's last backup.
    assert site.server.run(ELAUNCH, "checkpoint", "verify", "s3://bucket/job").returncode == 0

    with Launcher(head.folder / "calm") as other:
        calm = other.start("--nproc-per-node=3", workload(job), STEPS).finish()
    digests = [sorted(end["digest"] for end in each.notes("end")) for each in (calm, head)]
    assert digests[0] == digests[1]
    assert len(digests[0]) == 3
    print(figures)


@pytest.mark.slow
def test_a_job_goes_on_without_a_host_that_is_cut_off_and_that_one_learns_of_the_end(site):
    site.words = ["--nnodes=2:3", "nodes.gather=2m", "nodes.silence=12s", workload("weighted_job")]
    site.network.resolve("head", site.hosts["a"])
    head, _, last = nodes = [site.start(name) for name in "abc"]
    trains_on(head, world=3)
    snapshot_past(head, site.run_dir("a"), 0)
    assert "another host already answers" in site.start("d", "--node-rank=0").finish(2).output
    site.seconds_to_notice(head, "a", lambda: site.cut_off("c"))
    trains_on(head, world=2)
    (head.folder / "notes/end").touch()
    for node in nodes:
        assert "✓ finished at step" in node.finish().output
    assert "out of touch with the head" in last.output
    assert resumptions(site.run_dir("a")) == ["memory"]
    require_weights_of_one_rank(head)
