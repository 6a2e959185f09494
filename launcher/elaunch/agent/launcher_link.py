"""An agent's line to the launcher of its node."""

from elaunch.channel import Channel
from elaunch.entries import Ended, Entry, Notice
from elaunch.events import Output, Signalled
from elaunch.plan import Plan


class LauncherLink:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.signals: Channel[Signalled] | None = Channel.connect(plan.console_socket, Signalled)
        self._channel = self.signals

    def show(self, message: Output | Entry) -> None:
        self._channel.send(message)

    def resign(self, notice: Notice) -> None:
        self._channel.send(notice)

    def close(self, ended: Ended) -> None:
        if self.plan.member and not self.plan.member.is_head:
            self._channel.send(ended)
