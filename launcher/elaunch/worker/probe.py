"""Adapts torch and JAX when a script imports them, so that unchanged scripts are covered too."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from elaunch.worker import jax_group, torch_group
from elaunch.worker.link import Link


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a hook once its module has been imported. Importing stays the script's decision."""

    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        hook = self._hooks.pop(name, None)
        if hook is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._hooks[name] = hook  # the caller may only be asking whether it is installed
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if self._hooks.pop(name, None):
                hook(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install(link: Link) -> None:
    if link.seat is None:
        return
    timeouts = link.seat.run.timeouts
    hooks: dict[str, Callable[[ModuleType], None]] = {
        "torch.distributed": lambda dist: torch_group.adapt(dist, link, timeouts),
        "jax": lambda jax: jax_group.adapt(jax, link, timeouts),
    }
    sys.meta_path.insert(0, _AfterImport(hooks))
