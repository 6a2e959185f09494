"""Whether the run is well. A probe may kill on a no, so what elaunch will mend itself is a yes."""

from typing import Any

from elaunch.monitoring.live_status import LiveStatus
from elaunch.protocol.text import format_duration

_LONGEST_ABSENCE = 300.0  # of the launcher's loop, which comes round every second


def ailment(live_status: LiveStatus, backstop: float, now: float) -> str | None:
    """`backstop` is timeouts.collective, which no deadline exceeds."""
    status = live_status.status
    if status.state == "failed":
        return status.reason or "the run has failed"
    if (absent := now - live_status.attended) > _LONGEST_ABSENCE:
        return f"the launcher has been stuck for {format_duration(absent)}"
    if status.suspicion and (still := now - live_status.suspected) > backstop:
        summary = status.suspicion.summary
        return f"suspected for {format_duration(still)}, longer than any deadline: {summary}"
    return None


def as_json(live_status: LiveStatus, backstop: float, now: float) -> dict[str, Any]:
    status, reason = live_status.status, ailment(live_status, backstop, now)
    return {
        "healthy": reason is None,
        "reason": reason,
        "state": status.state,
        "suspected": status.suspicion is not None,
        "step": status.step,
        "attempt": status.attempt,
        "seconds_since_progress": round(max(0.0, now - live_status.progressed), 3),
    }
