"""Runs the checks in order: quick ones first, and each before those that depend on it."""

import dataclasses
from collections.abc import Callable

from elaunch.config.compose import Config
from elaunch.doctor import (
    collective,
    frameworks,
    hardware,
    limits,
    private_apis,
    ptrace,
    storage,
    versions,
)
from elaunch.doctor.results import CheckResult, FoundDevices, ok, warning
from elaunch.doctor.runner import CheckRunner
from elaunch.launcher.request import LaunchRequest, request_for


def request_of(config: Config) -> LaunchRequest:
    """Return the request that a run would have. A recipe gives its name, but is not loaded."""
    name = config.recipe.name if config.recipe else "<name>"
    return request_for(dataclasses.replace(config, recipe=None), [], [name], "module")


def run_checks(config: Config, show: Callable[[CheckResult], None]) -> None:
    """Run all checks. Raises UsageError before the first result, or ChecksInterrupted."""
    request, runner = request_of(config), CheckRunner(show)
    runner.run(versions.check())
    present = runner.run(hardware.check()) or FoundDevices()
    installed = [name for name in frameworks.NAMES if frameworks.is_installed(name)]
    usable: dict[str, FoundDevices] = {}
    for name in frameworks.NAMES:
        if name in installed:
            if seen := runner.run(frameworks.check(name, present)):
                usable[name] = seen
        elif installed:
            show(ok(name, "not installed"))
    if not installed:
        fix = "pip install 'elaunch[torch]', or 'elaunch[jax]'"
        show(warning("frameworks", "neither torch nor JAX is installed", fix))
    for each in (*usable, None):
        runner.run(private_apis.check(each, in_full=False))
    for check in (ptrace.check(), *limits.checks(request), *storage.checks(request)):
        runner.run(check)
    for name, seen in usable.items():
        runner.run(collective.check(name, seen.gpus, config.settings))
    if not usable:
        runner.run(collective.check(None, 0, config.settings))


def list_private_apis(show: Callable[[CheckResult], None]) -> None:
    """Show a result for every private API. Raises ChecksInterrupted."""
    runner = CheckRunner(show)
    for name in (*filter(frameworks.is_installed, frameworks.NAMES), None):
        runner.run(private_apis.check(name, in_full=True))
