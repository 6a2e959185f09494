"""Runs hooks when the script imports a module, and replaces functions that it has imported."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

Hook: TypeAlias = tuple[str, Callable[[ModuleType], object]]  # A module's name, and its hook.

_REPLACED = ("init_process_group", "new_group", "initialize")


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls hooks after their module is imported. It never imports a module by itself."""

    def __init__(self, hooks: dict[str, list[Callable[[ModuleType], object]]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        hooks = self._hooks.pop(name, None)
        if hooks is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._hooks[name] = hooks  # The caller may only be checking that it is installed.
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
    """Replace a function in its own module, and in every module that has imported it by name."""
    name = original.__name__
    for names in _namespaces_with(name, len(sys.modules)):
        if names.get(name) is original:
            names[name] = replacement


def prepare_replacements() -> None:
    """Search the modules in a template. After a fork, the search would copy a page per module."""
    for name in _REPLACED:
        _namespaces_with(name, len(sys.modules))


@functools.lru_cache(maxsize=len(_REPLACED))
def _namespaces_with(name: str, modules: int) -> list[dict[str, Any]]:
    """Return the namespaces that define `name`. The cache is valid until `modules` changes."""
    # `vars` would load a lazy module.
    namespaces = (
        object.__getattribute__(module, "__dict__")
        for module in list(sys.modules.values())
        if ModuleType in type(module).__mro__
    )
    return [names for names in namespaces if name in names]


def after_imports(hooks: list[Hook]) -> None:
    """Run each hook when its module is imported, or now if it already is, as in a warm rank."""
    pending: dict[str, list[Callable[[ModuleType], object]]] = {}
    for name, hook in hooks:
        if module := sys.modules.get(name):
            hook(module)
        else:
            pending.setdefault(name, []).append(hook)
    # This goes just before the standard finders, so that a finder that only records imports still
    # sees all of them.
    place = sys.meta_path.index(importlib.machinery.BuiltinImporter)
    sys.meta_path.insert(place, _AfterImport(pending))
