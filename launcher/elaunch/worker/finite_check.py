"""Keeping NaN and infinities out of checkpoints, and finding their first step and rank."""

import collections
import math
from typing import Any, NoReturn

from elaunch.checkpoint import saving
from elaunch.checkpoint.errors import NonFinite
from elaunch.checkpoint.finite import (
    INFINITIES,
    AllowedNonFinite,
    NonFiniteArrays,
    NonFiniteValue,
    path_of,
)
from elaunch.checkpoint.flat_tree import FlatTree
from elaunch.checkpoint.group import Group
from elaunch.protocol.events import NonFiniteState
from elaunch.protocol.text import format_ranks
from elaunch.worker import metrics as metric_values
from elaunch.worker.link import AgentLink

_LOSSES_KEPT = 512
_CHECKS_PER_ATTEMPT = 20  # so each attempt narrows the suspect steps to a twentieth


class FiniteCheck:
    """Checks the state, not the loss, which may be non-finite in a step that a scaler skips."""

    def __init__(self, group: Group, link: AgentLink, exempt: tuple[str, ...]) -> None:
        # Infinities in the run's first commit are taken to be intentional, and stay allowed.
        self.infinities: NonFiniteArrays | None = None
        self.enabled = "*" not in exempt
        self.clean_step = 0  # the state was finite after this many steps
        self._group, self._link, self._exempt = group, link, exempt
        self._losses: collections.deque[tuple[int, Any]] = collections.deque(maxlen=_LOSSES_KEPT)
        self._non_finite_ranks: list[int] = []  # only the leader knows

    def allowance(self) -> AllowedNonFinite:
        return AllowedNonFinite(self.infinities or {}, self._exempt)

    def note_loss(self, step: int, loss: Any) -> None:
        self._losses.append((step, metric_values.keep(loss)))

    def check(self, tree: FlatTree, expected: NonFiniteArrays) -> None:
        """Scan the tree, and raise NonFinite on every rank if any rank finds such a value.

        The run's first check also allows the `expected` infinities from then on.
        """
        group = self._group

        def conclude(by_rank: list[tuple[NonFiniteArrays, NonFiniteArrays]]) -> NonFiniteArrays:
            if self.infinities is None:
                self.infinities = _infinities_of([each for pair in by_rank for each in pair])
            self.validate([found for found, _ in by_rank])
            return self.infinities

        self.infinities = group.collect(
            lambda: (saving.scan_non_finite(tree, group), expected),
            tuple[NonFiniteArrays, NonFiniteArrays],
            conclude,
            NonFiniteArrays,
        )

    def validate(self, by_rank: list[NonFiniteArrays]) -> None:
        """On the leader, raise NonFinite if any rank found a value that is not allowed."""
        new = [self.allowance().unexpected(arrays) for arrays in by_rank]
        self._non_finite_ranks = [rank for rank, arrays in enumerate(new) if arrays]
        if self._non_finite_ranks:
            merged = {name: kinds for arrays in new for name, kinds in arrays.items()}
            name, others = min(merged), len(merged) - 1
            what = "NaN" if merged[name] & NonFiniteValue.NAN else "an infinity"
            more = f" and {others} more" if others else ""
            raise NonFinite(f"the state holds {what} in {name}{more}")

    def report(self, error: NonFinite, finished: int) -> NoReturn:
        """Report and raise an error that was found after `finished` steps. All ranks call this."""
        report = self._group.collect(
            self._onset,
            int | None,
            lambda onsets: self._blame(error, finished, onsets),
            NonFiniteState,
        )
        # Send it before raising, so that the run rolls back even if the script catches the error.
        self._link.send(report)
        raise NonFinite(report.summary) from None

    def _onset(self) -> int | None:
        """Return the step since which this rank's loss has been non-finite, if it is."""
        onset = None
        for step, kept in reversed(self._losses):
            loss = metric_values.value_of(kept)
            if loss is None or math.isfinite(loss):
                break
            onset = step
        return onset

    def _blame(self, error: NonFinite, finished: int, onsets: list[int | None]) -> NonFiniteState:
        last, size = finished - 1, self._group.size
        first = min((onset for onset in onsets if onset is not None), default=None)
        earliest = [] if first is None else [r for r, onset in enumerate(onsets) if onset == first]
        summary, culprits = str(error), [0] if size == 1 else []
        if 0 < len(earliest) < size:
            culprits = earliest
            summary += f"; the loss became non-finite first on {format_ranks(earliest)}"
        elif len(self._non_finite_ranks) < size:
            culprits = self._non_finite_ranks
            summary += f", on {format_ranks(culprits)} only"
        low = min(max(self.clean_step, self._link.page.snapshot_step), last)
        to_check = {*range(last, low - 1, -math.ceil((finished - low) / _CHECKS_PER_ATTEMPT))}
        if first is not None:
            to_check |= {first - 2, first - 1, first}  # a bad gradient shows in the next loss
        elif low < last:
            summary += f"; it appeared in one of steps {low}-{last}"
        step = last if first is None else max(first, low)
        return NonFiniteState(summary, culprits, step, (low, last), tuple(sorted(to_check)))


def _infinities_of(by_rank: list[NonFiniteArrays]) -> NonFiniteArrays:
    merged: NonFiniteArrays = {}
    for arrays in by_rank:
        for name, found in arrays.items():
            merged[path_of(name)] = merged.get(path_of(name), 0) | int(found & INFINITIES)
    return merged
