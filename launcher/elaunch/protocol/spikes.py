"""What the ranks and the policy share about a loss spike."""

from typing import Literal, TypeAlias

from msgspec import Struct

OnSpike: TypeAlias = Literal["warn", "rollback", "ignore"]
Series: TypeAlias = list[tuple[int, float]]  # a metric's values, each with its step

LOSS = "loss"
# A bad gradient shows only in a later loss, so the state is trusted only this many steps earlier.
MARGIN = 4
# A run counts as past a spike this many steps after the step that confirmed it.
AFTERMATH = 16


class Spike(Struct, frozen=True):
    """A metric of one rank has jumped and stayed high."""

    metric: str
    onset: int  # the first step whose value was unusual
    noticed: int  # the first step whose value was over the threshold
    confirmed: int  # the last step that was judged
    usual: float
    peak: float

    @property
    def safe_step(self) -> int:
        return safe_step_before(self.onset)

    @property
    def past_step(self) -> int:
        return self.confirmed + AFTERMATH


def safe_step_before(onset: int) -> int:
    """The newest state that is trusted, as a number of finished steps."""
    return max(0, onset - MARGIN)
