"""The releases of Ray that elaunch runs on. pyproject.toml has the same range."""

import importlib.metadata
import re

from elaunch.protocol.errors import UsageError

OLDEST, NEWEST = (2, 55), (2, 61)
REQUIREMENT = f"ray>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"


def is_tested(version: str) -> bool:
    return OLDEST <= _minor(version) <= NEWEST


def check_installed() -> str | None:
    """Refuses a Ray that is missing or too old, and returns a notice for one that is too new."""
    fix = f"pip install '{REQUIREMENT}'"
    try:
        version = importlib.metadata.version("ray")  # importing Ray takes a second
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(f"Ray is not installed. Install it with: {fix}") from None
    if _minor(version) < OLDEST:
        raise UsageError(
            f"Ray {version} is too old: without its token authentication, anyone who can reach "
            f"the job could run code in it. Upgrade with: {fix}"
        )
    if not is_tested(version):
        return f"Ray {version} is newer than elaunch was tested with; if the launch fails, {fix}"
    return None


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
