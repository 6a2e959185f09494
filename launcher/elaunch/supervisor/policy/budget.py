"""How many restarts a run gets, and how soon."""

from dataclasses import dataclass

from elaunch.events import Stage
from elaunch.plan import Restarts
from elaunch.supervisor.policy.attempt import Attempt
from elaunch.text import count

API_RESTARTS = 10
FIRST_BACKOFF = 0.5
MAX_BACKOFF = 5.0
_SETTLED_AFTER = 30.0  # a script that shows no progress has got going once it lasts this long


@dataclass
class Budget:
    settings: Restarts
    resumes_itself: bool = False
    failures: int = 0  # since the count was last reset
    false_starts: int = 0  # in a row

    @property
    def allowed(self) -> int:
        if self.settings.max is not None:
            return self.settings.max
        return API_RESTARTS if self.resumes_itself else 0

    @property
    def may_restart(self) -> bool:
        """For a reason that is no failure."""
        return self.resumes_itself or self.allowed > 0

    def spend(self, attempt: Attempt, now: float) -> float | None:
        """Count a failure. Returns the pause before the restart, or None if there is to be none."""
        self.failures += 1
        self.false_starts = 0 if got_going(attempt, now) else self.false_starts + 1
        if self.failures > self.allowed:
            return None
        if not self.false_starts:
            return 0.0
        return float(min(FIRST_BACKOFF * 2 ** min(self.false_starts - 1, 10), MAX_BACKOFF))

    def refund(self, failures: int) -> None:
        self.failures = max(0, self.failures - failures)

    def reward(self, attempt: Attempt, now: float) -> None:
        """The attempt has stored a step that the run had never stored."""
        since = attempt.stepping_since
        if since is not None and now - since >= self.settings.reset_after:
            self.failures = 0

    def refusal(self) -> str:
        if self.settings.max is None and not self.resumes_itself:
            return (
                "not restarted, since a script that does not resume itself would overwrite its own "
                "work. If it does resume, ask for restarts with restart.max=10"
            )
        return f"gave up after {count(self.failures, 'failure')} (restart.max={self.allowed})"


def got_going(attempt: Attempt, now: float) -> bool:
    positions = [position for position, _ in attempt.positions()]
    if any(position.uses_api for position in positions):
        return attempt.step() > attempt.first_step
    joined = bool(positions) and all(position.stage >= Stage.JOINED for position in positions)
    stepping = any(position.stepping for position in positions)
    return joined or stepping or now - attempt.started >= _SETTLED_AFTER
