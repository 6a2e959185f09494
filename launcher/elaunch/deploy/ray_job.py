"""A KubeRay RayJob. The launcher runs on the Ray head, and each worker pod is a node."""

import dataclasses
import importlib.metadata
import math

from elaunch.deploy import encoding, pods
from elaunch.deploy.pods import Manifest, Pod
from elaunch.deploy.workload import Workload

_DASHBOARD_PORT = 8265  # the operator calls it, with the token
_RETRIES = 3  # KubeRay cannot tell a lost head from a run that gave up


def manifests(workload: Workload, pod: Pod, token_secret: str | None) -> list[Manifest]:
    """Without a `token_secret`, KubeRay makes one."""
    # A node reserves all of its pod's resources, so that no pod gets two nodes.
    cores = str(workload.config.settings.cluster.cpus or math.ceil(pod.cpus or 1))
    defaults = {"cluster.code": "none", "cluster.gpus": str(workload.gpus), "cluster.cpus": cores}
    if workload.tpus:
        defaults["cluster.tpus"] = str(workload.tpus.chips)
    defaults |= pods.SETTINGS | {"run.stop_code": "0"}  # KubeRay would retry any other code.
    words = ["cluster.address=auto", *workload.overrides(defaults), *workload.words]
    head = dataclasses.replace(pod, devices={}, node_selector={}, cpus=1, memory=8 << 30)
    submitter = dataclasses.replace(head, cpus=0.5, memory=1 << 30, volumes=[], env_from=[])
    nodes = workload.config.settings.nodes
    workers = {
        "groupName": "nodes",
        "replicas": nodes.max,
        "minReplicas": nodes.min,
        "maxReplicas": nodes.max,
        "rayStartParams": {"num-cpus": cores},
        "template": pods.template(pod, workload.grace, {}),
    }
    if workload.tpus:  # a replica is a whole slice
        workers |= {"replicas": 1, "minReplicas": 1, "maxReplicas": 1, "numOfHosts": nodes.max}
    job = {
        "entrypoint": " ".join(["elaunch", *encoding.encode(words)]),
        "backoffLimit": _RETRIES,
        "shutdownAfterJobFinishes": True,
        "submitterPodTemplate": pods.template(submitter, workload.grace, {}),
        "rayClusterSpec": {
            "rayVersion": importlib.metadata.version("ray"),
            "authOptions": pods.without_empty({"mode": "token", "secretName": token_secret}),
            "headGroupSpec": {
                "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},  # no ranks run here
                "template": pods.template(head, workload.grace, {}),
            },
            "workerGroupSpecs": [workers],
        },
    }
    return [
        pods.network_policy(pod, {"ports": [{"port": _DASHBOARD_PORT}]}),
        pods.resource(pod, "ray.io/v1", "RayJob", job),
    ]
