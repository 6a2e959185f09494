"""The status page of a program rank, whose Python processes write to it one after another."""

import mmap

from elaunch.protocol.events import Stage
from elaunch.system.status_page import (
    _BEATS,
    _BLIND,
    _COLLECTIVES,
    _LIFTED_MS,
    _RETURNED,
    _STEPPING,
    _USES_API,
    StatusPage,
)

_HOLDER = mmap.PAGESIZE // 8 - 1


class ProgramPage(StatusPage):
    @property
    def holder(self) -> int:
        """The pid of the process that may write to the page."""
        return self._words[_HOLDER]

    def hand_to(self, pid: int) -> None:
        """Clear what the previous process left. The policy needs the counts never to decrease."""
        words = self._words
        words[_HOLDER] = pid
        collectives, words[_COLLECTIVES] = words[_COLLECTIVES], 0
        words[_BEATS] += collectives
        words[_RETURNED] = words[_STEPPING] = words[_USES_API] = words[_LIFTED_MS] = words[
            _BLIND
        ] = 0
        self.set_exiting(0)
        self.set_compiling(False)
        self.set_phase("", 0)
        # Do not go back before JOINED, since the rendezvous deadline runs once per attempt.
        self.set_stage(Stage.JOINED if self.status().stage >= Stage.JOINED else Stage.STARTING)

    def release(self) -> None:
        """The holder has exited. The program's remaining work is timed like an exit handler's."""
        self.set_compiling(False)
        self.set_phase("", 0)
        self.set_exiting(0)
        self.set_returned()
