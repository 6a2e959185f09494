"""The keys in Ray's store through which the head publishes its job and followers ask to join."""

import contextlib
import importlib.metadata
import sys

import msgspec

import elaunch
from elaunch.cluster.private_apis import GcsKVStore
from elaunch.protocol.joining import JobSpec
from elaunch.protocol.plan import LaunchPlan

_VERSIONS, _JOB_SPEC, _JOIN_REQUEST = b"versions", b"job-spec", b"join-request/"


def versions() -> dict[str, str]:
    """The versions that must be the same on every node."""
    return {
        "elaunch": elaunch.__version__,
        "Ray": importlib.metadata.version("ray"),
        "Python": ".".join(map(str, sys.version_info[:3])),
    }


class JoinStore:
    def __init__(self, address: str) -> None:
        self._store = GcsKVStore(address)

    def publish(self, job_spec: JobSpec) -> None:
        self._store.put(_JOB_SPEC, msgspec.msgpack.encode(job_spec))
        self._store.put(_VERSIONS, msgspec.json.encode(versions()))  # every release reads this form

    def versions(self) -> dict[str, str] | None:
        """The head's versions, or None until it has published its job."""
        published = self._store.get(_VERSIONS)
        return msgspec.json.decode(published, type=dict[str, str]) if published else None

    def job_spec(self) -> JobSpec:
        return msgspec.msgpack.decode(self._store.get(_JOB_SPEC), type=JobSpec)

    def request_join(self, ray_node: str, plan: LaunchPlan) -> None:
        self._store.put(_JOIN_REQUEST + ray_node.encode(), msgspec.msgpack.encode(plan))

    def take_join_requests(self) -> dict[str, LaunchPlan]:
        """Remove the pending requests, and return their plans by Ray's node id."""
        found = {}
        for key in self._store.keys_with(_JOIN_REQUEST):
            with contextlib.suppress(msgspec.DecodeError):
                plan = msgspec.msgpack.decode(self._store.get(key), type=LaunchPlan)
                found[key.removeprefix(_JOIN_REQUEST).decode()] = plan
            self._store.delete(key)
        return found
