"""The page of memory that a rank shares with its agent.

The agent reads it from outside, so a held GIL or a frozen process hides nothing, and a write costs
the rank no system call. Each word has one writer.
"""

import mmap
import os

from elaunch.events import Position, Stage

_STAGE, _STEP, _USES_API, _TIMEOUT_MS, _DONE, _MOVES, _HOLDS = range(7)
_PHASE = slice(64, 128)


class Page:
    def __init__(self, descriptor: int = -1) -> None:
        """With no descriptor, a page that nobody else sees."""
        self._memory = mmap.mmap(descriptor, mmap.PAGESIZE)
        self._words = memoryview(self._memory).cast("q")

    @staticmethod
    def new_descriptor() -> int:
        descriptor = os.memfd_create("elaunch-page")
        os.ftruncate(descriptor, mmap.PAGESIZE)
        return descriptor

    def close(self) -> None:
        self._words.release()
        self._memory.close()

    def position(self) -> Position:
        words = self._words
        phase = self._memory[_PHASE].partition(b"\0")[0].decode(errors="ignore")
        stage, timeout = Stage(words[_STAGE]), words[_TIMEOUT_MS] / 1000
        uses_api, done = bool(words[_USES_API]), bool(words[_DONE])
        return Position(stage, words[_STEP], uses_api, phase, timeout, done)

    @property
    def moves(self) -> int:
        return self._words[_MOVES]

    @property
    def holds(self) -> int:
        """How many orders the rank must have read before it starts another step."""
        return self._words[_HOLDS]

    # The rank's side

    def set_stage(self, stage: Stage) -> None:
        self._words[_STAGE] = stage
        self._words[_MOVES] += 1

    def set_step(self, step: int) -> None:
        self._words[_STEP] = step
        self._words[_MOVES] += 1

    def set_uses_api(self) -> None:
        self._words[_USES_API] = 1
        self._words[_MOVES] += 1

    def set_done(self) -> None:
        self._words[_DONE] = 1

    def set_phase(self, name: str, timeout: float) -> None:
        size = _PHASE.stop - _PHASE.start
        self._memory[_PHASE] = name.encode(errors="replace")[:size].ljust(size, b"\0")
        self._words[_TIMEOUT_MS] = round(timeout * 1000)
        self._words[_MOVES] += 1

    # The agent's side

    def add_hold(self) -> None:
        self._words[_HOLDS] += 1
