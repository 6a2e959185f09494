"""A script that cannot start at all: bad syntax, a missing import or a bad command line."""

import re
from dataclasses import replace

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.protocol.exit_codes import BAD_INPUT, GAVE_UP

GRACE = 2.0  # for the other ranks to show that they fail alike

_BROKEN = re.compile(r"(Syntax|Indentation|Tab|Import|ModuleNotFound)Error\b")
_USAGE = re.compile(
    r"^usage:|^Could not override '|^Error parsing override|^FATAL Flags parsing error",
    re.IGNORECASE,
)
_NO_MODULE = re.compile(r": (No module named \S+$|Error while finding module specification)")
_REFUSED = "refused its command line"


def reason(attempt: Attempt, rank: int) -> str | None:
    """Any other failure, such as a plain exit with code 1, may pass with a restart."""
    exited, raised = attempt.exits.get(rank), attempt.raised.get(rank)
    # Once the script has been seen to start, even a missing import may be a disk's hiccup.
    if not attempt.is_first or exited is None or exited.status.stepping or exited.status.step:
        return None
    if raised:
        broken = _BROKEN.match(raised.summary)
        return f"failed with {broken[0]}" if broken else None
    if exited.code == 1 and any(map(_NO_MODULE.search, exited.last_lines[-1:])):
        return "was not found"
    usage = exited.code > 0 and any(map(_USAGE.search, exited.last_lines))
    return _REFUSED if usage else None


def of_every_rank(attempt: Attempt, case: Diagnosis) -> Diagnosis:
    shared = reason(attempt, 0) if case.kind == "crash" else None
    if not shared or any(reason(attempt, rank) != shared for rank in range(attempt.world_size)):
        return case
    return replace(
        case,
        culprits=list(range(attempt.world_size)),
        summary=f"on every rank the script {shared} as it started",
        details=(),
        exit_code=BAD_INPUT if shared == _REFUSED else GAVE_UP,
    )
