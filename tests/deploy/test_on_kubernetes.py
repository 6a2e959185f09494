"""The manifests on a real API server with its Job controller, and each pod in a host."""

import json
import os
import time

import pytest
from awkward import ARGUMENTS, SCHEDULING, as_seen_by
from kube import Cluster

import elaunch
from compare import bits
from harness import ROOT, notes, wait_for, workload
from harness import elaunch as command
from hosts import Network

STORE = ("--volume=store:/store", "checkpoint.url=/store/run")


@pytest.fixture
def cluster(launcher):
    with Network(launcher.folder) as network:
        yield Cluster(network, launcher)


def manifests(folder, *words):
    done = command("k8s", "--image=trainer:1", "--name=job", *STORE, *words, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_arguments_and_variables_reach_the_script_unchanged(cluster, tmp_path):
    text = "".join(ARGUMENTS)
    words = ("--nnodes=2", "--env", f"TEXT={text}", workload("plain"), *ARGUMENTS)
    cluster.apply(manifests(tmp_path, *words))
    assert cluster.outcome("job") == ("Complete", "SuccessPolicy")
    seen = [(note["argv"][1:], note["env"]["TEXT"]) for note in notes(tmp_path, "start")]
    assert seen == [(as_seen_by(0), text)] * 2


@pytest.mark.slow
def test_giving_up_is_final(cluster, tmp_path):
    cluster.apply(manifests(tmp_path, "--env=RANK_FAULTS=raise 0 start", workload("plain")))
    assert cluster.outcome("job") == ("Failed", "PodFailurePolicy")
    assert [each.running.process.returncode for each in cluster.containers] == [1]


@pytest.mark.drill
@pytest.mark.parametrize("nodes", ["2", "1:2"])
def test_a_pod_on_a_bad_node_is_replaced_whether_it_is_the_head_or_not(cluster, tmp_path, nodes):
    cluster.bad_nodes = {0: 1, 1: 2}
    cluster.apply(manifests(tmp_path, f"--nnodes={nodes}", workload("counter_job"), 0))
    cluster.until(lambda: any(note["rank"] == 1 for note in notes(tmp_path, "step")))
    codes = sorted((it.index, it.running.process.poll() or 0) for it in cluster.containers)
    follower = 69 if nodes == "2" else 75
    assert codes == [(0, 0), (0, 69), (1, 0), (1, follower), (1, follower)]
    assert not cluster.get("job/job")["status"].get("conditions")


@pytest.mark.drill
def test_a_wrong_command_fails_the_job_at_once(cluster, tmp_path):
    cluster.apply(manifests(tmp_path, "--nnodes=1:2", "missing.py"))
    assert cluster.outcome("job") == ("Failed", "PodFailurePolicy")
    assert [it.running.process.returncode for it in cluster.containers if not it.index] == [2]


def replace_pod(cluster, code, evicted=False):
    """End pod 0 as a kubelet would. Return the seconds until it has a successor, if it gets one."""

    def pending():
        found = cluster.get("pods")["items"]
        return [
            pod["metadata"]["name"]
            for pod in found
            if pod["status"]["phase"] == "Pending" and pod["spec"]["hostname"] == "job-0"
        ]

    (pod,) = wait_for(pending)
    cluster.bind(pod)
    if evicted:
        cluster.evict_pod(pod)
    ended = int(time.time())
    cluster.report_exit(pod, code, finishedAt=time.strftime("%FT%TZ", time.gmtime(ended)))
    wait_for(lambda: pending() or cluster.get("job/job")["status"].get("conditions"))
    return round(time.time() - ended, 1) if pending() else None


@pytest.mark.drill
def test_the_twelfth_preemption_is_replaced_as_fast_as_the_first(cluster, tmp_path):
    cluster.apply(manifests(tmp_path, "--nnodes=2", "train.py"))
    ways = [(75, False), (75, True), (137, True)] * 4
    delays = [replace_pod(cluster, *way) for way in ways]
    print(f"\nseconds until each replacement: {delays}")
    assert max(delays) < 19  # the controller's second delay would be 20 s


@pytest.mark.drill
def test_a_pod_that_keeps_failing_ends_the_job(cluster, tmp_path):
    cluster.apply(manifests(tmp_path, "--nnodes=2", "train.py"))
    delays = [replace_pod(cluster, code) for code in [69, 137, 75] * 5 + [69]]
    assert max(delays[:-1]) < 19
    assert delays[-1] is None
    assert cluster.get("job/job")["status"]["conditions"][0]["reason"] == "MaxFailedIndexesExceeded"


@pytest.mark.drill
def test_the_api_server_takes_every_scheduling_option_and_the_docs_patch(cluster, tmp_path):
    cluster.kubectl("create", "priorityclass", "low", "--value=1")
    patch = f"--patch={ROOT}/configs/kubernetes/patch.yaml"
    text = manifests(tmp_path, *SCHEDULING, patch, "train.py")
    cluster.kubectl("apply", "--validate=strict", "-f-", input=text)
    (pod,) = wait_for(lambda: cluster.get("pods")["items"])
    assert pod["metadata"]["annotations"]["note"] == "".join(ARGUMENTS)
    assert pod["spec"]["nodeSelector"] == {"spot": "true", "example.com/rack": "010"}
    assert pod["spec"]["containers"][0]["resources"]["limits"]["rdma/hca"] == "1"


@pytest.mark.drill
def test_stop_ends_the_job_and_a_new_job_resumes(cluster, tmp_path):
    def steps():
        return [note["step"] for note in notes(tmp_path, "step") if note["rank"] == 0]

    text = manifests(tmp_path, "--nnodes=2", workload("counter_job"), 0)
    volume = cluster.claim("store")
    for _ in range(2):
        before = len(steps())
        cluster.apply(text)
        cluster.until(lambda before=before: len(steps()) > before + 5)
        cluster.until(lambda: [it["state"] for it in elaunch.list_runs(volume)] == ["running"])
        assert elaunch.stop_run(volume / "run")["step"] == len(steps())
        assert cluster.outcome("job") == ("Failed", "PodFailurePolicy")
        cluster.kubectl("delete", "job/job", "secret/elaunch-token", "--wait=false")
        cluster.kubectl("delete", "pods", "--all", "--force", "--wait=false")
    assert steps() == list(range(len(steps())))
    assert [each.running.process.returncode for each in cluster.containers] == [130] * 4


@pytest.mark.drill
def test_the_recipe_comes_through_the_preemption_of_each_pod(cluster, launcher, tmp_path):
    recipe = ("+recipe=librispeech", "recipe.steps=120", "recipe.batch_size=4")
    recipe += ("recipe.eval_sample=2", "checkpoint.every=10")
    calm = launcher.start(*recipe, "workers.per_node=2", OMP_NUM_THREADS=1).finish()
    options = ("--env=OMP_NUM_THREADS=1", "--nnodes=2", "workers.per_node=1")
    cluster.apply(manifests(tmp_path, *options, *recipe))

    def trains_past(step):
        head = cluster.newest(0)
        done = head and command("status", head.host.disk / "scratch/run", "--json", cwd=tmp_path)
        status = json.loads(done.stdout) if done and done.stdout else {}
        return status.get("state") == "running" and status["step"] > step and status["step"]

    def replaced(container, step):
        cluster.until(lambda: cluster.newest(container.index) is not container)
        return cluster.until(lambda: trains_past(step + 15))

    step = cluster.until(lambda: trains_past(5))
    head, evicted = cluster.newest(0), cluster.newest(1)
    cluster.evict(evicted)
    step = replaced(evicted, step)
    assert (evicted.running.process.returncode, head.running.process.poll()) == (75, None)
    cluster.until(lambda: "resumed from step" in head.running.output)
    assert "0 steps lost" in head.running.output

    survivor = cluster.newest(1)
    cluster.evict(head, gently=False)
    step = replaced(head, step)
    assert survivor.running.process.poll() is None

    head = cluster.newest(0)
    head.running.process.terminate()  # no eviction, so only the exit code tells
    cluster.until(lambda: cluster.newest(0) is not head)
    assert head.running.process.returncode == 75
    assert cluster.outcome("job") == ("Complete", "SuccessPolicy")
    assert not cluster.get("job/job")["status"].get("failed")
    assert cluster.newest(1) is survivor
    assert "WER" in cluster.newest(0).running.output
    stored = (cluster.claim("store") / "run", calm.folder / "run/checkpoints")
    assert bits(elaunch.load(stored[0])) == bits(elaunch.load(stored[1]))


@pytest.mark.drill
def test_the_ray_job_fits_kuberays_own_definition(cluster, tmp_path):
    if not (definition := os.environ.get("RAYJOB_CRD")):
        pytest.skip("needs RAYJOB_CRD: the path of KubeRay's ray.io_rayjobs.yaml")
    cluster.kubectl("create", "-f", definition)
    cluster.kubectl("create", "priorityclass", "low", "--value=1")
    wait_for(lambda: "rayjobs" in cluster.kubectl("api-resources"))
    options = ("--ray-job", "--token-secret=token", "--gpus=8", "--memory=64Gi", "--nnodes=2:4")
    cluster.apply(manifests(tmp_path, *options, *SCHEDULING, "train.py", *ARGUMENTS))
    job = cluster.get("rayjob/job")["spec"]
    groups = [job["rayClusterSpec"]["headGroupSpec"], *job["rayClusterSpec"]["workerGroupSpecs"]]
    for template in (job["submitterPodTemplate"], *(group["template"] for group in groups)):
        pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}}
        cluster.kubectl("create", "--dry-run=server", "-f-", input=json.dumps(pod))
