"""The same failure at the same step, again and again."""

from elaunch.plan import Focus, Restarts
from elaunch.supervisor.policy.attempt import Attempt
from elaunch.supervisor.policy.case import Case
from elaunch.text import format_ranks

TIMES = 3
_NOT_THE_STEPS_FAULT = ("node-lost", "leak", "storage")
_MOST_RANKS = 64


class Repeats:
    def __init__(self, settings: Restarts) -> None:
        self.count = 0
        self.skipped = settings.skipped
        self._max_skips = settings.max_skips
        self._last: tuple[Case, int] | None = None  # with the steps that were finished

    def note(self, case: Case, attempt: Attempt, got_going: bool) -> bool:
        """Whether this failure is one too many."""
        uses_api = any(position.uses_api for position, _ in attempt.positions())
        # An unchanged script's step is unknown, so once it runs, no two failures are known alike.
        if case.kind in _NOT_THE_STEPS_FAULT or (got_going and not uses_api):
            self.count, self._last = 0, None
            return False
        same = self._last is not None and _same(self._last, (case, attempt.step()))
        narrowing = self._last is not None and self._last[0].suspects != case.suspects
        self.count, self._last = self.count + 1 if same else 1, (case, attempt.step())
        return self.count >= TIMES and not narrowing

    def allow_one_more(self) -> None:
        """The next attempt will run on other nodes."""
        self.count = min(self.count, TIMES - 2)

    def skip(self, step: int) -> bool:
        if step in self.skipped or len(self.skipped) >= (self._max_skips or 0):
            return False
        self.skipped |= {step}
        self.count, self._last = 0, None
        return True

    def refusal(self, step: int | None) -> str:
        if step is None:
            return f"the same failure {self.count} times running; a restart would not help"
        text = f"the same failure at step {step}, {self.count} times running"
        if self._max_skips is None:
            return f"{text}; restart.on_repeat=skip would pass over that step"
        return f"{text}, and no more steps may be skipped (restart.max_skips={self._max_skips})"

    def focus(self) -> Focus:
        if self._last is None:
            return Focus(self.skipped)
        case = self._last[0]
        return Focus(self.skipped, case.step, self.count >= TIMES - 1, case.probes)


def rows_of(attempt: Attempt, case: Case) -> str | None:
    """A line for each rank, the culprits first."""
    drawn = [(rank, drew) for (rank, _), drew in attempt.drew.items() if drew.step == case.step]
    drawn.sort(key=lambda each: (each[0] not in case.culprits, each[0]))
    lines = [
        f"{format_ranks([rank])} had rows {', '.join(map(str, drew.rows))} (of {drew.size})"
        for rank, drew in drawn[:_MOST_RANKS]
    ]
    return "\n".join(lines) or None


def _same(before: tuple[Case, int], now: tuple[Case, int]) -> bool:
    (old, old_finished), (new, new_finished) = before, now
    if (old.kind, old.signature) != (new.kind, new.signature):
        return False
    if new.step is None:
        return old.step is None and old_finished == new_finished
    return new.step == old.step or bool(
        old.suspects and old.suspects[0] <= new.step <= old.suspects[1]
    )
