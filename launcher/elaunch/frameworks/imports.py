"""Running code of ours when the script imports a module, and changing what it imported."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

Hook: TypeAlias = tuple[str, Callable[[ModuleType], object]]  # with the name of its module

_REPLACED = ("init_process_group", "new_group", "initialize")


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls hooks once their module has been imported. Importing stays the script's decision."""

    def __init__(self, hooks: dict[str, list[Callable[[ModuleType], object]]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        hooks = self._hooks.pop(name, None)
        if hooks is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._hooks[name] = hooks  # the caller may only be asking whether it is installed
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for hook in self._hooks.pop(name, ()):
                hook(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def replace_everywhere(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Also in the modules that have imported the function by its name."""
    name = original.__name__
    for names in _namespaces_with(name, len(sys.modules)):
        if names.get(name) is original:
            names[name] = replacement


def prepare_replacements() -> None:
    """For a template: after a fork, this search would copy a page for each module."""
    for name in _REPLACED:
        _namespaces_with(name, len(sys.modules))


@functools.lru_cache(maxsize=len(_REPLACED))
def _namespaces_with(name: str, modules: int) -> list[dict[str, Any]]:
    """The answer stands while the number of `modules` does."""
    # Not `vars`, which would load a lazy module.
    namespaces = (
        object.__getattribute__(module, "__dict__")
        for module in list(sys.modules.values())
        if ModuleType in type(module).__mro__
    )
    return [names for names in namespaces if name in names]


def after_imports(hooks: list[Hook]) -> None:
    """In a warm rank, some of the modules are there already."""
    pending: dict[str, list[Callable[[ModuleType], object]]] = {}
    for name, hook in hooks:
        if module := sys.modules.get(name):
            hook(module)
        else:
            pending.setdefault(name, []).append(hook)
    # Just before the finders of files: one that only watches imports must still see them all.
    place = sys.meta_path.index(importlib.machinery.BuiltinImporter)
    sys.meta_path.insert(place, _AfterImport(pending))
