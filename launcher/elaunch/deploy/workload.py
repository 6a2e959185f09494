"""An elaunch command that is checked on this machine and then run by a scheduler."""

import math
import re
from dataclasses import dataclass
from pathlib import PurePath

from elaunch.config import settings
from elaunch.config.compose import Config
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import count
from elaunch.system.accelerators.tpu import Tpu
from elaunch.system.redaction import redact, without_logins

_PLACEMENT_SETTINGS = ("nodes.endpoint", "nodes.rank", "nodes.address", "cluster.address")
_SHUTDOWN = 120
_MARGIN = 30  # seconds for the signal to arrive and for the launcher to clean up


@dataclass(frozen=True)
class TpuSlice:
    type: str  # GKE's name for it
    topology: str
    chips: int  # on each host
    hosts: int


@dataclass(frozen=True)
class Workload:
    words: list[str]  # as they were typed
    script: list[str]
    config: Config
    gpus: int  # on each node
    tpus: TpuSlice | None = None

    @property
    def name(self) -> str:
        """The run's name as a DNS label, short enough for the scheduler to add a suffix."""
        recipe = self.config.recipe
        own = recipe.name if recipe else PurePath(self.script[0]).name.removesuffix(".py")
        label = re.sub(r"[^a-z0-9]+", "-", (self.config.settings.run.name or own).lower())
        return (label if label[:1].isalpha() else f"run-{label.lstrip('-')}")[:47].rstrip("-")

    @property
    def counts(self) -> tuple[int, ...]:
        return self.config.parsed.nodes.allowed

    @property
    def grace(self) -> int:
        """Seconds between the signal to stop and the scheduler's SIGKILL."""
        return math.ceil(self._shutdown) + _MARGIN

    def sets(self, key: str) -> bool:
        """Whether the user chose this setting: by a flag, an override or the recipe's file."""
        group, name = key.split(".")
        value, default = (
            getattr(getattr(each, group), name)
            for each in (self.config.settings, settings.Settings())
        )
        return key in self.config.overridden or value != default

    def overrides(self, defaults: dict[str, str]) -> list[str]:
        """Return overrides for these defaults and the common ones, except those the user set."""
        defaults = defaults | {"timeouts.shutdown": f"{self._shutdown:g}s"}
        if self.gpus:
            defaults["workers.per_node"] = str(self.gpus)
        elif self.tpus:
            defaults["workers.per_node"] = str(Tpu().processes(self.tpus.chips))
        return [f"{key}={value}" for key, value in defaults.items() if not self.sets(key)]

    def check(self) -> None:
        given = self.config.settings
        if any(re.match(r"\+*monitor\.webhook=.*://", word) for word in self.words):
            raise UsageError(
                "the webhook's URL is a secret, which would be printed and stored with the "
                "job; give monitor.webhook=env:NAME (on Kubernetes, with --env-from SECRET)"
            )
        for word in self.words:
            refuse_password(word)
        if key := next(filter(self.sets, _PLACEMENT_SETTINGS), None):
            raise UsageError(f"{key} depends on where the job is placed; leave it and its flag out")
        if given.run.resume == "never":
            raise UsageError(
                "run.resume=never would start over after every preemption; to start afresh, "
                "choose another run.name and checkpoint.url"
            )
        if given.workers.per_node == "gpu" and not self.gpus:
            raise UsageError("workers.per_node=gpu, but no GPU is asked for; add --gpus")
        if self.tpus and (given.nodes.min, given.nodes.max) != (self.tpus.hosts,) * 2:
            raise UsageError(
                f"a TPU slice of {self.tpus.topology} has {count(self.tpus.hosts, 'host')}, and "
                "needs all of them; leave out --nnodes, nodes.min and nodes.max"
            )

    @property
    def _shutdown(self) -> float:
        timeouts = self.config.parsed.timeouts
        chosen = "shutdown" in timeouts.chosen
        return timeouts.shutdown if chosen else min(_SHUTDOWN, timeouts.collective)


def refuse_password(text: str) -> None:
    if without_logins(text) != text:
        raise UsageError(
            f"{redact(text)} holds a password, which would be printed and stored with the job; "
            "pass it in a variable instead (on Kubernetes, with --env-from SECRET)"
        )
