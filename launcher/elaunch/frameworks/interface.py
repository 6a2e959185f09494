"""What a rank asks of a framework, and what the framework's code may ask of the rank."""

import abc
import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from elaunch.frameworks.imports import Hook
from elaunch.frameworks.private_apis import PrivateApi
from elaunch.protocol.diagnostics import Collective
from elaunch.protocol.events import RankMessage
from elaunch.protocol.plan import RankContext, TimeoutConfig
from elaunch.system.status_page import StatusPage


@dataclass(frozen=True)
class FrameworkBuild:
    version: str
    libraries: tuple[str, ...]  # each with its version
    cuda: int | None  # the major version that it was built for
    gpus: int = 0
    tpus: int = 0
    rocm: bool = False


class RankLink(Protocol):
    """A rank's connection to its agent. With no launcher, `seat` is None."""

    @property
    def page(self) -> StatusPage: ...
    @property
    def rank_context(self) -> RankContext | None: ...
    def send(self, message: RankMessage) -> None: ...
    def log(self, text: str, warning: bool = False) -> None: ...
    def warn_once(self, text: str) -> None: ...
    def rendezvous(
        self, address: str, own_timeout: float
    ) -> contextlib.AbstractContextManager[None]: ...


class Sensor(Protocol):
    """The probe's thread calls these while the script runs."""

    def poll(self) -> bool:
        """Bring the page up to date, and say whether the rank waits in a collective."""

    def collectives(self) -> tuple[Collective | None, Collective | None]:
        """The oldest that is unfinished, and the newest."""

    def versions(self) -> dict[str, str]: ...
    def settings(self) -> dict[str, str]: ...


class Framework(abc.ABC):
    """A method that is not abstract has the default that suits a framework without the feature.

    Only `variables`, the hooks and `join` may be called before the framework is imported.
    """

    name: str
    private_apis: tuple[PrivateApi, ...]
    device_test: str  # Python code that a user can run to see which devices the framework finds
    # It has no optimizer step to count, so each compiled call stands for a step.
    calls_are_steps = False

    # Starting and ending a rank

    @abc.abstractmethod
    def variables(self, compile_cache: str | None) -> dict[str, str]:
        """Defaults for a rank's environment, which the framework reads as it is imported."""

    @abc.abstractmethod
    def hooks(
        self, link: RankLink, timeouts: TimeoutConfig, add_sensor: Callable[[Sensor], None]
    ) -> list[Hook]:
        """What to do when a script imports the framework's modules, even an unchanged script."""

    def build_hooks(self) -> list[Hook]:
        """Those of `hooks` that a template needs too, since a library may compile as it loads."""
        return []

    def make_resumable(self) -> None:
        """Apply the patches that a bit-exact resume needs. Only `elaunch.init` asks for them."""
        return

    def shield_loader_workers(self, signals: frozenset[int]) -> None:
        """Keep a scheduler's signals from ending the processes that load a rank's data."""
        return

    @abc.abstractmethod
    def join(self, link: RankLink, timeouts: TimeoutConfig) -> Any:
        """Join the group of ranks, unless the script has, and return this rank's device."""

    def waits_at_exit(self) -> bool:
        """Whether an ordinary exit would wait for the other ranks."""
        return False

    # Warm starts

    def fork_hazard(self) -> str | None:
        """What an import has done that rules out forking ranks from this process."""
        return None

    def is_seeded(self) -> bool:
        """Whether somebody has chosen the seed of the global generator."""
        return False

    def reseed(self) -> None:
        """Give a forked rank's global generator a seed of its own."""
        return

    # State

    def rng_state(self) -> dict[str, Any]:
        """That of the global generators, as NumPy arrays, so that reading it needs no framework."""
        return {}

    def set_rng_state(self, state: dict[str, Any]) -> None:
        return None

    def holds_state(self, kind: type) -> bool | None:
        """Whether a loop should commit each object of this class. None for an unknown class."""
        return None

    def immutable_arrays(self, state: Any) -> Iterator[Any]:
        """The tree's arrays that a step replaces, and does not change in place."""
        return iter(())

    def was_donated(self, state: Any) -> bool:
        """Whether a later step has used up some of the tree's arrays."""
        return False

    @abc.abstractmethod
    def wait_for_devices(self, state: Any) -> None: ...

    # Metrics. Each of these passes over a value that is not the framework's own.

    @abc.abstractmethod
    def local_scalar(self, value: Any) -> Any:
        """This rank's copy. Reducing it would be a collective, and only one rank reads metrics."""

    def keep_scalar(self, value: Any) -> Any:
        """The value in a form that is cheap to hold on to. It does not wait for a device."""
        return value

    @abc.abstractmethod
    def fetch_scalar(self, value: Any) -> tuple[Any, Callable[[], bool]] | None:
        """Start to bring a value to the host. Returns it, and a test of whether it has arrived."""

    # `elaunch doctor`

    @abc.abstractmethod
    def inspect_build(self) -> FrameworkBuild:
        """Import the framework and run a small computation. This starts its devices."""


def fingerprint(data: bytes) -> str:
    """For what should be alike in all ranks, and is too long to send."""
    return "#" + hashlib.blake2b(data, digest_size=4).hexdigest()
