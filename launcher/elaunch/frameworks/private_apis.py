"""Attaches to the frameworks' private APIs, and records whether each one worked.

Each framework's `private_apis.py` lists the APIs that elaunch patches or relies on. A missing API
never fails a job. The job loses the feature that the entry names, and the launch warns once.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from elaunch.frameworks.imports import Hook


@dataclass(frozen=True)
class PrivateApi:
    name: str
    module: str  # The API matters only to a script that imports this module.
    needs: tuple[str, ...]  # Attributes of that module, or `other.module:attribute`.
    without: str  # What a job loses if the API is missing.
    patched: bool = False  # False if the API is only called or read.
    since: tuple[int, ...] = ()  # The first version that has it, if some supported ones do not.
    # False if this build or version does not need the API.
    applies: Callable[[], bool] = lambda: True

    @property
    def framework(self) -> str:
        return self.module.partition(".")[0]


_problems: dict[PrivateApi, str | None] = {}  # For each API that was tried. None if it worked.
_listeners: list[Callable[[str], None]] = []


def attach(api: PrivateApi, patch: Callable[[], object] | None = None) -> bool:
    """Check that the API is there, and apply `patch` if so. Returns whether that worked."""
    if not api.applies():
        return False
    try:
        for need in api.needs:
            module, _, path = need.rpartition(":")
            functools.reduce(getattr, path.split("."), _module(module or api.module))
        if patch:
            patch()
    except Exception as error:
        failed(api, error)
        return False
    _problems.setdefault(api, None)
    return True


def failed(api: PrivateApi, error: BaseException) -> None:
    """Record that the API is missing, or did not work when it was used."""
    if not _problems.get(api):
        _problems[api] = f"{type(error).__name__}: {error}"
        for listener in _listeners:
            listener(describe_loss(api))


def warn_through(warn: Callable[[str], None]) -> None:
    """Have `warn` called for each API that has failed, and for each that fails from now on."""
    if warn not in _listeners:
        _listeners.append(warn)
        for api in [api for api, problem in _problems.items() if problem]:
            warn(describe_loss(api))


def checks(apis: tuple[PrivateApi, ...]) -> list[Hook]:
    """Return hooks that check the unpatched APIs, whose absence no patch would reveal."""
    return [(api.module, functools.partial(_check, api)) for api in apis if not api.patched]


def problem_of(api: PrivateApi) -> str | None:
    return _problems.get(api, "it was never attached")


def describe_loss(api: PrivateApi) -> str:
    version = sys.modules[api.framework].__version__
    text = f"{api.framework} {version} does not offer {api.name}, so {api.without}"
    if is_expected(api):
        return text
    return f"{text}; {api.framework} {'.'.join(map(str, api.since))} has it"


def is_expected(api: PrivateApi) -> bool:
    """Whether the imported version of the framework is known to have the API."""
    return version_of(api.framework) >= api.since


def version_of(package: str) -> tuple[int, ...]:
    """(2, 14, 0) for an imported package of version 2.14.0a0+git1."""
    return tuple(map(int, re.findall(r"\d+", str(sys.modules[package].__version__))[:3]))


def _check(api: PrivateApi, _: object) -> None:
    attach(api)


def _module(name: str) -> Any:
    return sys.modules.get(name) or importlib.import_module(name)
