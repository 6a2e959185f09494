"""Checks the installed version of Ray, and says how to install a missing package.

`importlib.metadata` is slow to import, and ranks import this module, so functions import it.
"""

import re

from elaunch.protocol.errors import UsageError

OLDEST_RAY, NEWEST_RAY = (2, 55), (2, 61)  # pyproject.toml has the same range
RAY_REQUIREMENT = f"ray>={OLDEST_RAY[0]}.{OLDEST_RAY[1]},<{NEWEST_RAY[0]}.{NEWEST_RAY[1] + 1}"


def is_tested_ray(version: str) -> bool:
    return OLDEST_RAY <= _minor(version) <= NEWEST_RAY


def check_ray() -> str | None:
    """Raise if Ray is missing or too old. Return a notice if it is newer than was tested."""
    import importlib.metadata

    fix = f"pip install '{RAY_REQUIREMENT}'"
    try:
        version = importlib.metadata.version("ray")  # importing Ray takes a second
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(f"Ray is not installed. Install it with: {fix}") from None
    if _minor(version) < OLDEST_RAY:
        raise UsageError(
            f"Ray {version} is too old: without its token authentication, anyone who can reach "
            f"the job could run code in it. Upgrade with: {fix}"
        )
    if not is_tested_ray(version):
        return f"Ray {version} is newer than elaunch was tested with; if the launch fails, {fix}"
    return None


def install_hint(extra: str) -> str:
    """The pip command for an extra. It pins the frameworks, or pip would upgrade JAX for Flax."""
    import importlib.metadata

    installed = importlib.metadata.distributions
    pins = [f"{name}=={it.version}" for name in ("torch", "jax") for it in installed(name=name)]
    # With elaunch already installed, pip adds just the extra's packages.
    return " ".join([f"Install it with: pip install 'elaunch[{extra}]'", *dict.fromkeys(pins)])


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
