"""Checks the installed versions against the ranges in elaunch's package metadata."""

import importlib.metadata
import platform
import shlex
import sys
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

import elaunch
from elaunch.doctor.results import Check, CheckResult, failure, ok, warning

_REINSTALL = "install elaunch again with pip, in a new virtual environment"


def check() -> Check:
    return Check("packages", _versions, _REINSTALL)


def requirements(extra: str = "") -> list[Requirement]:
    """Return the core's and the extra's requirements, or [] if elaunch is not installed."""
    try:
        listed = map(Requirement, importlib.metadata.requires("elaunch") or [])
    except importlib.metadata.PackageNotFoundError:
        return []
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]


def installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def version_problem(requirement: Requirement, version: str | None) -> str | None:
    if version is None:
        return f"{requirement.name} is not installed"
    if requirement.specifier.contains(version, prereleases=True):
        return None
    return f"{requirement.name} {version} is outside the supported {requirement.specifier}"


def pip_install(*wanted: Requirement) -> str:
    return shlex.join(["pip", "install", *(f"{each.name}{each.specifier}" for each in wanted)])


def _versions() -> Iterator[CheckResult]:
    if not (core := requirements()):
        summary = f"{elaunch.__version__} is not installed, so its supported versions are unknown"
        yield warning("elaunch", summary, "pip install -e PATH_OF_THE_CLONE")
        return
    yield ok("elaunch", f"{elaunch.__version__} in {elaunch.__path__[0]}")

    python = platform.python_version().rstrip("+")
    supported = SpecifierSet(importlib.metadata.metadata("elaunch")["Requires-Python"])
    if supported.contains(python, prereleases=True):
        yield ok("python", f"{python} at {sys.executable}")
    else:
        fix = f"make a virtual environment with Python {supported}, and install elaunch there"
        yield failure("python", f"{python} is outside the supported {supported}", fix)

    ray = [each for each in core if each.name == "ray"]
    others = [each for each in core if each.name != "ray"]
    yield _judge("ray", ray, str(installed("ray")))
    yield _judge("packages", others, f"the other {len(others)} are of supported versions")


def _judge(name: str, wanted: list[Requirement], if_ok: str) -> CheckResult:
    problems = {
        each: text for each in wanted if (text := version_problem(each, installed(each.name)))
    }
    if problems:
        return failure(name, "; ".join(problems.values()), pip_install(*problems))
    return ok(name, if_ok)
