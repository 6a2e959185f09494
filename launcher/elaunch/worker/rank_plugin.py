"""The worker's one extension point: a module that every rank loads if a variable names it.

It lets a higher layer run code in the ranks. `elaunch drill` uses it to inject faults.
"""

import importlib
import os
from typing import TYPE_CHECKING, Protocol, cast

from elaunch.worker.link import AgentLink

if TYPE_CHECKING:  # `job` imports NumPy, which an unchanged script may not need
    from elaunch.worker.job import Job

PLUGIN_VARIABLE = "ELAUNCH_RANK_PLUGIN"


class RankPlugin(Protocol):
    """What the module must define."""

    job_class: "type[Job]"  # `elaunch.init` returns an instance of this class

    def attach(self, link: AgentLink) -> None:
        """Called once, after the probe is installed and before the script runs."""


def load() -> RankPlugin | None:
    name = os.environ.get(PLUGIN_VARIABLE)
    return cast(RankPlugin, importlib.import_module(name)) if name else None
