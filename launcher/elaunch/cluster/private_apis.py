"""Every use of Ray's private APIs. Check this file when a new release of Ray comes out.

Ray is imported inside the functions, because the launcher imports this module.
"""

import contextlib
import importlib
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elaunch.system import packages

_KV_NAMESPACE, _KV_TIMEOUT = b"elaunch", 10.0

_SERVICES = ("start_monitor", "start_api_server", "start_log_monitor")
# The raylet always starts two agents of Ray's own, and waits for files with their ports.
_AGENT = re.compile(r"(--(?:dashboard|runtime_env)_agent_command)=")
_PORTS = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
_WAIT = "import os, time\nparent = os.getppid()\nwhile os.getppid() == parent: time.sleep(5)"
_STUB = shlex.join([sys.executable, "-I", "-S", "-c", _WAIT])


def skip_unused_services() -> None:
    """Keep Ray from starting the services that elaunch does not use. `ray.init` has no option.

    Each service is a Python that imports Ray. With Ray's agents, they would double the time until
    the first rank starts.
    """
    node = getattr(sys.modules.get("ray._private.node"), "Node", None)
    for service in _SERVICES:
        if hasattr(node, service):
            setattr(node, service, lambda *_, **__: None)


@contextlib.contextmanager
def stub_ray_agents(version: str) -> Iterator[None]:
    """Replace Ray's dashboard agent and runtime-env agent with idle processes.

    Only the tested releases are known to accept the stubs.
    """
    if not packages.is_tested_ray(version):
        yield
        return
    services: Any = sys.modules["ray._private.services"]
    start = services.start_ray_process

    def start_with_stubs(command: list[str], *args: Any, **kwargs: Any) -> Any:
        if any(map(_AGENT.match, command)):
            flags = dict(word.partition("=")[::2] for word in command)
            for port in _PORTS:
                Path(flags["--session_dir"], f"{port}_port_{flags['--node_id']}").write_text("-1")
            command = [f"{m[1]}={_STUB}" if (m := _AGENT.match(w)) else w for w in command]
        return start(command, *args, **kwargs)

    services.start_ray_process = start_with_stubs
    try:
        yield
    finally:
        services.start_ray_process = start


def start_node(**parameters: Any) -> Any:
    """Start a Ray node that joins a head, as children of this process."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    skip_unused_services()
    return Node(RayParams(**parameters), head=False, shutdown_at_exit=False, spawn_reaper=False)


def init_options(address: str, temp_dir: str | None = None) -> dict[str, str]:
    """The arguments of `ray.init` that set the driver's own address and Ray's folder."""
    return {"_node_ip_address": address} | ({"_temp_dir": temp_dir} if temp_dir else {})


class GcsKVStore:
    """elaunch's namespace in the key-value store of Ray's head (the GCS)."""

    def __init__(self, address: str) -> None:
        self._client = _gcs_client(address)

    def put(self, key: bytes, value: bytes) -> None:
        self._client.internal_kv_put(key, value, True, _KV_NAMESPACE, _KV_TIMEOUT)

    def get(self, key: bytes) -> bytes:
        """The value, which is empty if the key is missing."""
        return self._client.internal_kv_get(key, _KV_NAMESPACE, _KV_TIMEOUT) or b""

    def keys_with(self, prefix: bytes) -> list[bytes]:
        return list(self._client.internal_kv_keys(prefix, _KV_NAMESPACE, _KV_TIMEOUT))

    def delete(self, key: bytes) -> None:
        self._client.internal_kv_del(key, False, _KV_NAMESPACE, _KV_TIMEOUT)


def live_nodes(head: str) -> list[tuple[str, str]]:
    """Each live node's address and the path of its raylet's socket. It works before `ray.init`."""
    return [
        (node.node_manager_address, node.raylet_socket_name)
        for node in _gcs_client(head).get_all_node_info().values()
        if node.state == node.ALIVE
    ]


def can_scale_to_gpus() -> bool:
    """Whether the cluster's autoscaler may add nodes with GPUs."""
    from ray._private.state import state

    most: Any = getattr(state, "get_max_resources_from_cluster_config", dict)()
    return bool(most and most.get("GPU"))


def free_resources() -> dict[str, dict[str, float]]:
    """The unreserved resources, by Ray's node id."""
    from ray._private.state import state

    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    """The ids of the nodes that Ray is about to take away."""
    from ray._private.state import state

    return set(state.get_draining_nodes()) if hasattr(state, "get_draining_nodes") else set()


def _gcs_client(address: str) -> Any:
    return importlib.import_module("ray._raylet").GcsClient(address=address)
