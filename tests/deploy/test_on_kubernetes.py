"""The manifests on a real API server with its Job controller, and each pod in a host."""

import json
import os

import pytest
from awkward import ARGUMENTS, as_seen_by
from kube import Cluster

import elaunch
from compare import bits
from harness import elaunch as command
from harness import notes, wait_for, workload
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
    cluster.apply(manifests(tmp_path, "--env=MISHAPS=raise 0 start", workload("plain")))
    assert cluster.outcome("job") == ("Failed", "PodFailurePolicy")
    assert [each.running.process.returncode for each in cluster.containers] == [1]


@pytest.mark.drill
def test_the_recipe_comes_through_the_preemption_of_each_pod(cluster, launcher, tmp_path):
    recipe = ("+recipe=librispeech", "recipe.steps=80", "recipe.eval_sample=2")
    calm = launcher.start(*recipe, "workers.per_node=2").finish()
    cluster.apply(manifests(tmp_path, "--nnodes=2", "workers.per_node=1", *recipe))

    def status():
        head = cluster.newest(0)
        done = head and command("status", head.scratch / "run", "--json", cwd=tmp_path)
        return json.loads(done.stdout) if done and done.stdout else {}

    def trains_past(step):
        found = status()
        return found.get("state") == "running" and found["step"] > step and found["step"]

    step = cluster.until(lambda: trains_past(5))
    cluster.evict(first := cluster.newest(1))
    cluster.until(lambda: cluster.newest(1) is not first)
    cluster.until(lambda: trains_past(step + 15))
    assert [each["kind"] for each in status()["incidents"]] == ["preempted"]

    head, other = cluster.newest(0), cluster.newest(1)
    head.running.process.terminate()  # as when its node shuts down: only the exit code tells
    cluster.until(lambda: cluster.newest(0) is not head)
    assert cluster.outcome("job") == ("Complete", "SuccessPolicy")

    codes = [each.running.process.returncode for each in (first, head, other, cluster.newest(0))]
    assert (codes, len(cluster.containers)) == ([75, 75, 0, 0], 4)
    assert not cluster.get("job/job")["status"].get("failed")
    assert "WER" in cluster.newest(0).running.output
    stored = (cluster.claim("store") / "run", calm.folder / "run/checkpoints")
    assert bits(elaunch.load(stored[0])) == bits(elaunch.load(stored[1]))


@pytest.mark.drill
def test_the_ray_job_fits_kuberays_own_definition(cluster, tmp_path):
    if not (definition := os.environ.get("RAYJOB_CRD")):
        pytest.skip("needs RAYJOB_CRD: the path of KubeRay's ray.io_rayjobs.yaml")
    cluster.kubectl("create", "-f", definition)
    wait_for(lambda: "rayjobs" in cluster.kubectl("api-resources"))
    options = ("--ray-job", "--token-secret=token", "--gpus=8", "--memory=64Gi", "--nnodes=2:4")
    cluster.apply(manifests(tmp_path, *options, "train.py", *ARGUMENTS))
    job = cluster.get("rayjob/job")["spec"]
    groups = [job["rayClusterSpec"]["headGroupSpec"], *job["rayClusterSpec"]["workerGroupSpecs"]]
    for template in (job["submitterPodTemplate"], *(group["template"] for group in groups)):
        pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}}
        cluster.kubectl("create", "--dry-run=server", "-f-", input=json.dumps(pod))
