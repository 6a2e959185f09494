"""Changes an object of a framework for the length of one training."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute or a method on one instance."""
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = before


def wrapped(
    owner: Any, name: str, hook: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Have `hook` called in the place of a method. It gets the method as its first argument."""
    return replaced(owner, name, functools.partial(hook, getattr(owner, name)))


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def overrides(instance: Any, method: str, packages: tuple[str, ...]) -> bool:
    """Whether code from outside `packages` defines this method of the instance."""
    module = getattr(getattr(instance, method, None), "__module__", None)
    return module is not None and not module.startswith(packages)


def assigns(instance: Any, name: str | None) -> bool:
    """Whether a method of the instance sets an attribute of this name, on any object."""
    methods = (
        inspect.unwrap(it) for _, it in inspect.getmembers(type(instance), inspect.isfunction)
    )
    return any(
        (each.opname, each.argval) == ("STORE_ATTR", name)
        for method in filter(inspect.isfunction, methods)
        for each in dis.get_instructions(method)
    )
