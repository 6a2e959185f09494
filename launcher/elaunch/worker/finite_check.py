"""Keeping non-finite state out of the checkpoints, and working out where it came from."""

import collections
import math
from typing import Any, NoReturn

from elaunch.checkpoint import saving
from elaunch.checkpoint.errors import NonFinite
from elaunch.checkpoint.finite import AllowedNonFinite, NonFiniteArrays, NonFiniteValue, path_of
from elaunch.checkpoint.flatten import FlatTree
from elaunch.checkpoint.group import Group
from elaunch.protocol.events import NonFiniteState
from elaunch.protocol.text import format_ranks
from elaunch.worker import metrics as metric_values
from elaunch.worker.link import AgentLink

_LOSSES = 512
_PROBES = 20  # so each further attempt leaves a twentieth of the steps under suspicion
_INFINITIES = NonFiniteValue.PLUS_INFINITY | NonFiniteValue.MINUS_INFINITY


class FiniteCheck:
    """Only the state decides. A loss can be non-finite in a step that a loss scaler skips."""

    def __init__(self, group: Group, link: AgentLink, exempt: tuple[str, ...]) -> None:
        # The infinities of the run's first commit, which are there by design.
        self.infinities: NonFiniteArrays | None = None
        self.enabled = "*" not in exempt
        self.clean_step = 0  # the state was finite after this many
        self._group, self._link, self._exempt = group, link, exempt
        self._losses: collections.deque[tuple[int, Any]] = collections.deque(maxlen=_LOSSES)
        self._flawed_ranks: list[int] = []  # only the leader knows

    def allowance(self) -> AllowedNonFinite:
        return AllowedNonFinite(self.infinities or {}, self._exempt)

    def note_loss(self, step: int, loss: Any) -> None:
        self._losses.append((step, metric_values.keep(loss)))

    def check(self, outline: FlatTree) -> None:
        """Raises NonFinite on every rank."""
        group = self._group

        def conclude(by_rank: list[NonFiniteArrays]) -> NonFiniteArrays:
            if self.infinities is None:
                self.infinities = _infinities_of(by_rank)
            self.validate(by_rank)
            return self.infinities

        self.infinities = group.collect(
            lambda: saving.scan_non_finite(outline, group),
            NonFiniteArrays,
            conclude,
            NonFiniteArrays,
        )

    def validate(self, by_rank: list[NonFiniteArrays]) -> None:
        """On the leader, with what each rank found."""
        new = [self.allowance().unexpected(flaws) for flaws in by_rank]
        self._flawed_ranks = [rank for rank, flaws in enumerate(new) if flaws]
        if self._flawed_ranks:
            merged = {name: flaw for flaws in new for name, flaw in flaws.items()}
            name, others = min(merged), len(merged) - 1
            what = "NaN" if merged[name] & NonFiniteValue.NAN else "an infinity"
            more = f" and {others} more" if others else ""
            raise NonFinite(f"the state holds {what} in {name}{more}")

    def report(self, error: NonFinite, finished: int) -> NoReturn:
        """Every rank calls this with the error, which was found after `finished` steps."""
        verdict = self._group.collect(
            self._onset,
            int | None,
            lambda onsets: self._blame(error, finished, onsets),
            NonFiniteState,
        )
        # Sent before it is raised, so that a script that catches it is rolled back all the same.
        self._link.send(verdict)
        raise NonFinite(verdict.summary) from None

    def _onset(self) -> int | None:
        """The step since which this rank's loss has not been finite."""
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
            summary += f"; the loss went first on {format_ranks(earliest)}"
        elif len(self._flawed_ranks) < size:
            culprits = self._flawed_ranks
            summary += f", on {format_ranks(culprits)} only"
        low = min(max(self.clean_step, self._link.page.snapshot_step), last)
        probes = {*range(last, low - 1, -math.ceil((finished - low) / _PROBES))}
        if first is not None:
            probes |= {first - 2, first - 1, first}  # a bad gradient shows in the next step's loss
        elif low < last:
            summary += f"; that came about in one of steps {low}-{last}"
        step = last if first is None else max(first, low)
        return NonFiniteState(summary, culprits, step, (low, last), tuple(sorted(probes)))


def _infinities_of(by_rank: list[NonFiniteArrays]) -> NonFiniteArrays:
    merged: NonFiniteArrays = {}
    for flaws in by_rank:
        for name, found in flaws.items():
            merged[path_of(name)] = merged.get(path_of(name), 0) | int(found & _INFINITIES)
    return merged
