"""The phrases that the console and `elaunch status` share."""

import os
from collections.abc import Mapping

from elaunch.entries import Incident


def incident_line(incident: Incident) -> str:
    step = "" if incident.step is None else f", step {incident.step}"
    return f"attempt {incident.attempt}{step}: {incident.summary}"


def skip_line(step: int) -> str:
    return f"step {step} is skipped (restart.on_repeat=skip)"


def metrics_line(metrics: Mapping[str, float | None], most: int = 4) -> str:
    names = sorted(metrics, key=lambda name: name != "loss")[:most]
    return "  ".join(
        f"{n} {'nan' if metrics[n] is None else format(metrics[n], '.4g')}" for n in names
    )


def short_path(path: str) -> str:
    """Relative to the working directory, if it lies inside."""
    return path.removeprefix(os.getcwd().rstrip("/") + "/")
