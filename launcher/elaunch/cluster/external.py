"""Connects to an existing Ray cluster, and decides which resources each agent reserves there."""

import collections
import json
import os
from typing import Any

from elaunch.cluster import embedded, private_apis
from elaunch.protocol.errors import UsageError
from elaunch.protocol.joining import ExternalCluster
from elaunch.protocol.plan import LaunchPlan
from elaunch.system import network
from elaunch.system.accelerators import tpu
from elaunch.system.redaction import quote

DEFAULT_PORT = 6379


def connect(cluster: ExternalCluster, plan: LaunchPlan) -> dict[str, Any]:
    """Connect, and return the options for an agent's actor.

    An actor that Ray cannot place acts as a request to the autoscaler.
    """
    import ray

    code = {"working_dir": cluster.code, "excludes": list(cluster.left_out)}
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    is_sent = "working_dir" in (job.get("runtime_env") or {})  # by `ray job submit`
    try:
        ray.init(
            runtime_env=code if cluster.code and not is_sent else None,
            namespace=f"{embedded.NAMESPACE}-{plan.run.id}-{plan.run.generation}",
            log_to_driver=False,
            **_connection_options(cluster.address, plan.node_dir),
        )
    except ray.exceptions.AuthenticationError:
        raise UsageError(
            f"the Ray cluster at {cluster.address} wants another token. Set RAY_AUTH_MODE=token "
            "and RAY_AUTH_TOKEN as for Ray's own commands"
        ) from None
    except ray.exceptions.RuntimeEnvSetupError as error:
        raise UsageError(
            f"{cluster.code} cannot be sent to the nodes: {quote(str(error), 600)} Name a "
            "smaller folder with cluster.code, or list what to leave out in .rayignore"
        ) from None
    except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
        reason = quote(str(error).strip(), 600)
        raise UsageError(f"cannot use the Ray cluster at {cluster.address}: {reason}") from None
    options: dict[str, Any] = {"num_cpus": cluster.cpus, "num_gpus": cluster.gpus}
    if cluster.tpus:
        options |= {"num_gpus": 0, "resources": {tpu.Tpu.ray_resource: cluster.tpus}}
        hosts = plan.nodes.allowed[-1]
        if name := choose_slice(ray.nodes(), private_apis.free_resources(), cluster.tpus, hosts):
            options["label_selector"] = {tpu.RAY_SLICE: name}
    elif cluster.gpus is None:
        has_gpus = ray.cluster_resources().get("GPU") or private_apis.can_scale_to_gpus()
        options["num_gpus"] = plan.workers.per_node if has_gpus else 0
    return options | {"scheduling_strategy": "SPREAD"}


def choose_slice(
    nodes: list[dict[str, Any]], free: dict[str, dict[str, float]], chips: int, hosts: int
) -> str | None:
    """The TPU slice with the most free hosts, among those of the job's size.

    Returns None if no slice is up, or if the job has one node and any single host will do.
    """
    resource = tpu.Tpu.ray_resource
    sizes: dict[str, tuple[int, int]] = {}  # by slice: the number of hosts, and the chips on each
    free_hosts = collections.Counter[str]()
    for node in nodes:
        labels, has = node.get("Labels", {}), node["Resources"].get(resource)
        size = tpu.size_of(labels.get(tpu.RAY_TOPOLOGY, ""))
        if node["Alive"] and has and size and (name := labels.get(tpu.RAY_SLICE)):
            sizes[name] = max(1, int(size // has)), int(has)
            free_hosts[name] += free.get(node["NodeID"], {}).get(resource, 0) >= chips
    if not sizes or (hosts == 1 and all(size[0] == 1 for size in sizes.values())):
        return None
    # A slice of one host can be shared. A larger slice must be used whole.
    fitting = [
        name
        for name, size in sizes.items()
        if size == (hosts, chips) or (size[0] == hosts == 1 and size[1] >= chips)
    ]
    if not fitting:
        offers = (
            f"--nnodes={size[0]} cluster.tpus={size[1]}" for size in sorted({*sizes.values()})
        )
        raise UsageError(
            f"a TPU slice needs all of its hosts, and the cluster has none of {hosts} with {chips} "
            f"chips each; give {' or '.join(offers)}"
        )
    return max(sorted(fitting), key=lambda name: free_hosts[name])


def _connection_options(address: str, node_dir: str) -> dict[str, Any]:
    """Arguments for `ray.init`. A driver needs a local Ray node, so start one if there is none."""
    if address == "auto":
        return {"address": address}
    head, own_address = network.reach(network.parse_endpoint(address, DEFAULT_PORT))
    for node_address, raylet_socket in private_apis.live_nodes(str(head)):
        if network.is_own(node_address) and os.path.exists(raylet_socket):
            return {"address": str(head), **private_apis.init_options(node_address)}
    embedded.join(str(head), node_dir, own_address, cpus=0)
    return {"address": str(head), **private_apis.init_options(own_address, f"{node_dir}/ray")}
