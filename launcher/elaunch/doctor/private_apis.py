"""Checks the private APIs that elaunch uses, by attaching each one as a rank would."""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator

from elaunch import frameworks
from elaunch.config import parsing, settings
from elaunch.doctor.limits import remove_tree
from elaunch.doctor.results import Check, CheckMessage, ScratchFolder, ok, warning
from elaunch.frameworks import private_apis
from elaunch.frameworks.imports import after_imports
from elaunch.frameworks.private_apis import PrivateApi
from elaunch.protocol.text import count
from elaunch.system.status_page import StatusPage
from elaunch.worker.link import AgentLink

_IMPORT_LIMIT = 180.0
_FIX = "use a version that docs/versions.md lists with this API"

# No rank uses these, and elaunch's requirements admit only versions that have them.
_DEPENDENCIES = (
    PrivateApi(
        "the start of its services",
        "ray._private.node",
        ("Node.start_monitor", "Node.start_api_server", "Node.start_log_monitor"),
        "a launch takes longer",
    ),
    PrivateApi(
        "the start of its processes",
        "ray._private.services",
        ("start_ray_process", "ray._private.parameter:RayParams"),
        "a launch takes longer, and further nodes cannot join",
    ),
    PrivateApi(
        "the cluster's limits and its draining nodes",
        "ray._private.state",
        ("state.get_max_resources_from_cluster_config", "state.get_draining_nodes"),
        "on an existing cluster, a node's drain is not noticed in time to save",
    ),
    PrivateApi(
        "the expansion of defaults lists",
        "hydra._internal.defaults_list",
        ("_create_defaults_tree_impl",),
        "no config can be composed",
    ),
    PrivateApi(
        "its YAML loader and its parser",
        "omegaconf",
        ("_utils.get_yaml_loader", "base.parse"),
        "no config can be composed",
    ),
)


def check(framework: str | None, in_full: bool) -> Check:
    """Check a framework's APIs, or with None those of Ray and Hydra. Failures are always listed."""
    name = f"{framework or 'other'}-apis"

    def body() -> Iterator[CheckMessage]:
        # Importing a compiler makes its cache folder.
        with tempfile.TemporaryDirectory(prefix="elaunch-doctor-") as tempfile.tempdir:
            yield ScratchFolder(os.fsencode(tempfile.tempdir), tempfile.tempdir)
            outcomes = survey(framework)
        if not in_full:
            attached = sum(problem is None for problem in outcomes.values())
            yield ok(name, f"{attached} of {count(len(outcomes), 'private API')} attached")
        for api, problem in outcomes.items():
            if problem:
                cause = f" ({problem})" if private_apis.is_expected(api) else ""
                yield warning(name, private_apis.describe_loss(api) + cause, _FIX)
            elif in_full:
                verb = "patched" if api.patched else "used"
                yield ok(name, f"{verb}: {api.name} ({api.module}: {', '.join(api.needs)})")

    return Check(name, body, _FIX, _IMPORT_LIMIT, remove_tree)


def survey(name: str | None) -> dict[PrivateApi, str | None]:
    """Map each API to why it did not attach, or to None. This patches the process permanently."""
    framework = frameworks.get(name) if name else None
    apis = framework.private_apis if framework else _DEPENDENCIES
    hooks = private_apis.checks(apis)
    if framework:
        timeouts = parsing.timeouts(settings.Settings())
        hooks += framework.hooks(AgentLink(StatusPage()), timeouts, lambda sensor: None)
    after_imports(hooks)
    for api in apis:
        with contextlib.suppress(ImportError):  # it then counts as never attached
            importlib.import_module(api.module)
    if framework:
        framework.make_resumable()
        framework.shield_loader_workers(frozenset())
    return {api: private_apis.problem_of(api) for api in apis if api.applies()}
