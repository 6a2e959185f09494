"""elaunch: a fault-tolerant launcher for PyTorch and JAX training.

Names are imported on first use, so `import elaunch` loads none of Ray, Hydra, torch and JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elaunch.checkpoint.api import load, save
    from elaunch.checkpoint.errors import (
        CheckpointError,
        DamagedCheckpoint,
        NewerFormat,
        NoCheckpoint,
        NonFinite,
        ReplicaMismatch,
        StateMismatch,
        StorageError,
    )
    from elaunch.checkpoint.registry import register_type
    from elaunch.checkpoint.tree_nodes import PerRank
    from elaunch.cli.api import launch
    from elaunch.protocol.errors import UsageError
    from elaunch.worker.job import Job
    from elaunch.worker.start import init, recipe_settings

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DamagedCheckpoint",
    "Job",
    "NewerFormat",
    "NoCheckpoint",
    "NonFinite",
    "PerRank",
    "ReplicaMismatch",
    "StateMismatch",
    "StorageError",
    "UsageError",
    "init",
    "launch",
    "load",
    "recipe_settings",
    "register_type",
    "save",
]

_HOMES = {
    "Job": "worker.job",
    "PerRank": "checkpoint.tree_nodes",
    "UsageError": "protocol.errors",
    "init": "worker.start",
    "launch": "cli.api",
    "load": "checkpoint.api",
    "recipe_settings": "worker.start",
    "register_type": "checkpoint.registry",
    "save": "checkpoint.api",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'elaunch' has no attribute {name!r}")
    return getattr(
        importlib.import_module(f"elaunch.{_HOMES.get(name, 'checkpoint.errors')}"), name
    )
