"""The accelerators of this node's ranks, of whatever kind, compared with those at the launch."""

from collections.abc import Iterator

from elaunch.protocol.commands import CheckHealth
from elaunch.protocol.errors import DriverError
from elaunch.protocol.plan import LaunchPlan
from elaunch.protocol.text import count
from elaunch.system import accelerators


class NodeDevices:
    def __init__(self, plan: LaunchPlan) -> None:
        self._at_launch = plan.hardware
        self._accelerator = accelerators.named(plan.hardware.accelerator)
        # A lone node has no stand-in and no first check. So only a new fault counts against it,
        # and only one that rules out a restart.
        self._alone = plan.member is None
        self._tolerated = plan.hardware.faults if self._alone else ()

    def states(self) -> list[str]:
        try:
            return [device.describe() for device in self._accelerator.devices()]
        except DriverError as error:
            return [str(error)]

    def new_errors(self) -> list[str]:
        return self._accelerator.new_errors()

    def faults(self, check: CheckHealth) -> Iterator[str]:
        accelerator, had = self._accelerator, self._at_launch.devices
        env = self._at_launch.variables
        try:
            visible = len(accelerator.visible(env))
            faults = accelerator.faults(env, lost_only=self._alone)
        except DriverError as error:
            if had or check.devices:  # otherwise the job may never want them
                yield str(error)
            return
        yield from (fault for fault in faults if fault not in self._tolerated)
        if visible < had:
            yield f"it shows {count(visible, accelerator.label)}, and had {had} at the launch"
        elif visible < check.devices:
            yield f"it shows {count(visible, accelerator.label)}, and the job needs {check.devices}"
        elif visible and check.start_runtime and (problem := accelerator.start_problem(env)):
            yield problem
