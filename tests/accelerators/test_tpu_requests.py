"""Asking Kubernetes and Ray for TPUs, and for AMD's GPUs."""

import pytest
import yaml

from elaunch.cli import k8s
from elaunch.cluster.external import choose_slice
from elaunch.protocol.errors import UsageError

SLICE = "--tpus=4 --tpu-type=tpu-v6e-slice --tpu-topology=4x4"


@pytest.fixture
def render(capsys):
    def by_kind(words):
        k8s.main(["--image=trainer:1", "checkpoint.url=s3://b/run", *words.split(), "train.py"])
        return {each["kind"]: each["spec"] for each in yaml.safe_load_all(capsys.readouterr().out)}

    return by_kind


def test_a_job_has_a_pod_for_each_host_of_the_slice(render):
    job = render(SLICE)["Job"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    assert job["parallelism"] == 4
    assert container["resources"]["limits"] == {"google.com/tpu": 4}
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
        "cloud.google.com/gke-tpu-topology": "4x4",
    }
    assert {"workers.per_node=1", "nodes.min=4", "nodes.max=4"} <= set(container["args"])
    variables = {each["name"]: each for each in container["env"]}
    hosts = variables["TPU_WORKER_HOSTNAMES"]["value"].split(",")
    assert hosts == [f"train-{index}.{pod['subdomain']}" for index in range(4)]
    assert "job-completion-index" in str(variables["TPU_WORKER_ID"])


def test_a_ray_jobs_replica_is_a_whole_slice(render):
    job = render(f"--ray-job {SLICE}")["RayJob"]
    (workers,) = job["rayClusterSpec"]["workerGroupSpecs"]
    assert (workers["replicas"], workers["numOfHosts"]) == (1, 4)
    assert "cluster.tpus=4" in job["entrypoint"].split()
    assert "tpu" not in str(job["rayClusterSpec"]["headGroupSpec"])


def test_amds_gpus_have_a_resource_of_their_own(render):
    pod = render("--gpus=8 --gpu-vendor=amd")["Job"]["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"amd.com/gpu": 8}
    assert [each["key"] for each in pod["tolerations"]] == ["amd.com/gpu"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("--tpus=4", "takes three options"),
        (f"{SLICE} --nnodes=2:4", "needs all of them"),
        (f"{SLICE} --gpus=1", "exclude each other"),
        ("--tpus=8 --tpu-type=tpu-v6e-slice --tpu-topology=2x2", "cannot be split"),
    ],
)
def test_a_slice_that_cannot_be_is_refused(render, words, told):
    with pytest.raises(UsageError, match=told):
        render(words)


def test_on_ray_all_nodes_come_from_one_slice_of_the_jobs_size():
    nodes = [
        {
            "NodeID": f"{name}{host}",
            "Alive": True,
            "Resources": {"TPU": 4.0},
            "Labels": {"ray.io/tpu-slice-name": name, "ray.io/tpu-topology": topology},
        }
        for name, topology, hosts in [("busy", "2x4", 2), ("free", "2x4", 2), ("large", "4x4", 4)]
        for host in range(hosts)
    ]
    free = {node["NodeID"]: {"TPU": 4.0} for node in nodes[1:]}
    assert [choose_slice(nodes, free, 4, hosts) for hosts in (2, 4)] == ["free", "large"]
    assert choose_slice([], {}, 4, 2) is None
    with pytest.raises(UsageError, match=r"give --nnodes=2 cluster\.tpus=4 or --nnodes=4"):
        choose_slice(nodes, free, 4, 3)
