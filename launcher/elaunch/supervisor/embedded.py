"""A private Ray for one node: token-protected, on loopback, and unaware of any other."""

import os
import secrets
import site
import traceback
from pathlib import Path
from types import ModuleType

from elaunch import processes
from elaunch.supervisor import trimming

_OBJECT_STORE_BYTES = 80 << 20  # near Ray's minimum; unasked, it takes 30% of memory
_STARTS = 3


def environment(node_dir: Path) -> dict[str, str]:
    """The supervisor's environment. Ranks never see it: the fork server has the user's own."""
    # Ray asks cloud metadata servers who it is, unless this file is in its home.
    home = node_dir / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RAY_") and not name.lower().endswith("_proxy")
    }
    if search_path := inherited.get("PYTHONPATH"):
        folders = map(os.path.abspath, search_path.split(os.pathsep))
        inherited["PYTHONPATH"] = os.pathsep.join(folders)
    return inherited | {
        "HOME": str(home),
        "TMPDIR": str(node_dir),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every listener on 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # it would kill the agent for the ranks' use
        "RAY_health_check_failure_threshold": "1000",  # the policy decides when a node is lost
        "RAY_worker_niceness": "0",  # by default the agent would yield to the ranks that it watches
        "RAY_enable_metrics_collection": "0",
        "OMP_NUM_THREADS": "1",
    }


def start(node_dir: str) -> None:
    import ray

    trimming.leave_out_services()
    # Ray gives its own processes a fixed time to start, which a busy machine can miss.
    for _ in range(_STARTS - 1):
        try:
            with trimming.idle_agents(ray.__version__):
                return _init(ray, node_dir)
        except Exception:
            traceback.print_exc()
            ray.shutdown()
            processes.kill_children()
    return _init(ray, node_dir)


def _init(ray: ModuleType, node_dir: str) -> None:
    ray.init(
        address="local",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # like the GPUs: given, so that Ray does not go probing for them
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=f"{node_dir}/ray",
    )
