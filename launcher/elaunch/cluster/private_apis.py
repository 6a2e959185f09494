"""Starting Ray without the helpers that we have no use for. `ray.init` has no switch for them.

Each is a Python that imports Ray, and together they would double the time to the first rank.
"""

import contextlib
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elaunch.system import packages

_SERVICES = ("start_monitor", "start_api_server", "start_log_monitor")
# The raylet insists on two agents, and waits for their ports in files. Only the tested releases
# are known to accept a stand-in.
_AGENT = re.compile(r"(--(?:dashboard|runtime_env)_agent_command)=")
_PORTS = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
_WAIT = "import os, time\nparent = os.getppid()\nwhile os.getppid() == parent: time.sleep(5)"
_STAND_IN = shlex.join([sys.executable, "-I", "-S", "-c", _WAIT])


def leave_out_services() -> None:
    node = getattr(sys.modules.get("ray._private.node"), "Node", None)
    for service in _SERVICES:
        if hasattr(node, service):
            setattr(node, service, lambda *_, **__: None)


@contextlib.contextmanager
def idle_agents(version: str) -> Iterator[None]:
    if not packages.is_tested_ray(version):
        yield
        return
    services: Any = sys.modules["ray._private.services"]
    start = services.start_ray_process

    def start_trimmed(command: list[str], *args: Any, **kwargs: Any) -> Any:
        if any(map(_AGENT.match, command)):
            flags = dict(word.partition("=")[::2] for word in command)
            for port in _PORTS:
                Path(flags["--session_dir"], f"{port}_port_{flags['--node_id']}").write_text("-1")
            command = [f"{m[1]}={_STAND_IN}" if (m := _AGENT.match(w)) else w for w in command]
        return start(command, *args, **kwargs)

    services.start_ray_process = start_trimmed
    try:
        yield
    finally:
        services.start_ray_process = start
