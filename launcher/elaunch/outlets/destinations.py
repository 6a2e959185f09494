"""Which outlets a launch has."""

from dataclasses import dataclass, field

from elaunch import network


@dataclass(frozen=True)
class Destinations:
    listen: network.Endpoint | None = None
    tensorboard: bool | str = False  # a folder for many runs, or True for the run folder
    webhook: str | None = field(default=None, repr=False)
