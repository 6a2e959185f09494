"""Ray's own store on the head, where it posts its job and nodes apply to join.

That is a private API of Ray's, as is what it knows of draining nodes and of its autoscaler.
"""

import contextlib
import importlib.metadata
import sys
from typing import Any

import msgspec

import elaunch
from elaunch.protocol.joining import JobSpec
from elaunch.protocol.plan import LaunchPlan

_SPACE, _VERSIONS, _CHARTER, _APPLICANT = b"elaunch", b"versions", b"charter", b"applicant/"
_TIMEOUT = 10.0


def versions() -> dict[str, str]:
    return {
        "elaunch": elaunch.__version__,
        "Ray": importlib.metadata.version("ray"),
        "Python": ".".join(map(str, sys.version_info[:3])),
    }


def client_of(address: str) -> Any:
    return importlib.import_module("ray._raylet").GcsClient(address=address)


class JoinStore:
    def __init__(self, address: str) -> None:
        self._client = client_of(address)

    def post(self, job_spec: JobSpec) -> None:
        self._put(_CHARTER, msgspec.msgpack.encode(job_spec))
        self._put(_VERSIONS, msgspec.json.encode(versions()))  # its form must never change

    def versions(self) -> dict[str, str] | None:
        """None until the charter is posted."""
        posted = self._get(_VERSIONS)
        return msgspec.json.decode(posted, type=dict[str, str]) if posted else None

    def job_spec(self) -> JobSpec:
        return msgspec.msgpack.decode(self._get(_CHARTER), type=JobSpec)

    def apply(self, ray_node: str, plan: LaunchPlan) -> None:
        self._put(_APPLICANT + ray_node.encode(), msgspec.msgpack.encode(plan))

    def take_applicants(self) -> dict[str, LaunchPlan]:
        """By Ray's id of their node."""
        found = {}
        for key in self._client.internal_kv_keys(_APPLICANT, _SPACE, _TIMEOUT):
            with contextlib.suppress(msgspec.DecodeError):
                plan = msgspec.msgpack.decode(self._get(key), type=LaunchPlan)
                found[key.removeprefix(_APPLICANT).decode()] = plan
            self._client.internal_kv_del(key, False, _SPACE, _TIMEOUT)
        return found

    def _put(self, key: bytes, value: bytes) -> None:
        self._client.internal_kv_put(key, value, True, _SPACE, _TIMEOUT)

    def _get(self, key: bytes) -> bytes:
        return self._client.internal_kv_get(key, _SPACE, _TIMEOUT) or b""


def can_scale_to_gpus() -> bool:
    from ray._private.state import state

    most: Any = getattr(state, "get_max_resources_from_cluster_config", dict)()
    return bool(most and most.get("GPU"))


def free_resources() -> dict[str, dict[str, float]]:
    """By Ray's id of the node."""
    from ray._private.state import state

    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    from ray._private.state import state

    return set(state.get_draining_nodes()) if hasattr(state, "get_draining_nodes") else set()
