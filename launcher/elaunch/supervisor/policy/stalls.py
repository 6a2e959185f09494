"""Putting a stalled attempt into words."""

from dataclasses import dataclass, replace

from elaunch.causes import Cause
from elaunch.events import IncidentKind, Stage
from elaunch.exits import describe_exit
from elaunch.findings import Clue, Collective
from elaunch.supervisor.policy import stacks
from elaunch.supervisor.policy.attempt import Attempt, step_of
from elaunch.supervisor.policy.blame import Blame, Findings
from elaunch.supervisor.policy.case import UNDECIDED, Case, last_logged
from elaunch.supervisor.policy.deadlines import Deadline
from elaunch.supervisor.policy.differences import minority
from elaunch.text import format_duration, format_ranks, shorten

_MOST_WAITS, _MOST_STACKS, _MOST_QUOTED, _EXCERPT_FRAMES = 4, 12, 4, 8


@dataclass(frozen=True)
class Stall:
    attempt: Attempt
    findings: Findings
    blame: Blame
    causes: dict[str, Cause]

    @property
    def at_rendezvous(self) -> bool:
        return any(at.stage is Stage.RENDEZVOUS for at, _ in self.attempt.live())

    def suspicion(self, idle: float) -> Case:
        long, culprits = format_duration(round(idle)), self.blame.culprits
        if self.at_rendezvous:
            return self._rendezvous(long)
        who = f"{self.attempt.who(culprits)} made no" if culprits else "no rank made"
        return self._case("hang", culprits, f"{who} progress for {long}{self._place(culprits)}")

    def overrun(self, deadline: Deadline) -> Case:
        long = f"{format_duration(deadline.seconds)} ({deadline.source})"
        culprits = self.blame.culprits
        if self.at_rendezvous:
            return self._rendezvous(long)
        summary = f"no rank made progress for {long}"
        if culprits:
            summary = f"{self.attempt.who(culprits)} hung{self._place(culprits)} for {long}"
        knob = deadline.source if deadline.source.startswith("timeouts.") else "that timeout"
        advice = (
            "Start at the top of the culprit's stack, and at those of its children. If it was only "
            f"slow, raise {knob}, or declare the work with job.phase."
        )
        return self._case("hang", culprits, summary, advice=advice)

    def timed_out(self, idle: float, rank: int, line: str) -> Case:
        """A timeout of the script's or of its framework's came before elaunch's deadline."""
        long, culprits = format_duration(round(idle)), self.blame.culprits
        summary = f"{self.attempt.who(culprits)} hung{self._place(culprits)} for {long}"
        advice = (
            "Start at the top of the culprit's stack, and at those of its children. If it was only "
            "slow, raise the timeout that the script gives its process group."
        )
        case = self._case("hang", culprits, summary, advice=advice)
        return replace(case, details=(*case.details, f"rank {rank} then timed out: {line}"))

    def frozen(self, ranks: list[int], seconds: float) -> Case:
        summary = (
            f"{self.attempt.who(ranks)} stayed stopped by a signal for {format_duration(seconds)}"
            f"{self._place(ranks, ', in')}"
        )
        advice = "Find what sent it SIGSTOP. To stop ranks yourself, set timeouts.on_expiry=warn."
        return self._case("hang", ranks, summary, advice=advice)

    def logged(self, clue: Clue, then: str) -> Case:
        cause = self.causes[clue.cause]
        summary = f"{self.attempt.who([clue.rank])} logged signs of {clue.cause}, and {then}"
        kind = "hang" if cause.kind == "crash" else cause.kind
        case = self._case(kind, [clue.rank], summary + self._place([clue.rank]))
        if clue.passed:
            details = (f"rank {clue.rank} logged: {clue.line}", *case.details)
            case = replace(case, details=details, causes=(cause, *case.causes))
        return replace(case, signature=clue.cause)

    def desync(self, culprits: list[int], operations: dict[Collective, list[int]]) -> Case:
        summary = "ranks are in different collectives"
        if culprits:
            summary = f"{self.attempt.who(culprits)} went into another collective than the rest"
        where = [
            f"{_are(ranks)} in {_named(wait)}{self._place(ranks, ', called from')}"
            for wait, ranks in operations.items()
        ]
        advice = (
            "Every rank must make the same collectives in the same order, with the same shapes. "
            "Look for a branch on the rank or on the data, and for loaders of unequal length."
        )
        return self._case("desync", culprits, summary, where[:_MOST_WAITS], advice)

    def desertion(self) -> Case:
        culprits = self.blame.culprits
        summary = f"{self.attempt.who(culprits)} ended with no error while others needed it"
        case = self._case("silent-exit", culprits, summary)
        exited = self.attempt.exits.get(culprits[0])
        return replace(case, log=exited.log if exited else None)

    def _rendezvous(self, long: str) -> Case:
        positions = self.attempt.positions()
        came = {rank for at, ranks in positions if at.stage >= Stage.RENDEZVOUS for rank in ranks}
        absent = sorted(set(range(self.attempt.world_size)) - came)
        tried: dict[str, list[int]] = {}
        for rank, address in self.attempt.addresses.items():
            tried.setdefault(address, []).append(rank)
        details = [f"{format_ranks(ranks)} arrived, at {at}" for at, ranks in tried.items()]
        places: dict[str, list[int]] = {}
        for rank in absent:
            places.setdefault(self._place([rank]) or " still starting", []).append(rank)
        details += [f"{_are(ranks)}{place}" for place, ranks in places.items()]
        if absent:
            summary = f"{self.attempt.who(absent)} had not come to the rendezvous after {long}"
            advice = (
                "See where the missing ranks are. If they are only slow, raise timeouts.rendezvous."
            )
        else:
            absent = minority(tried.values())
            summary = f"all ranks came to the rendezvous, and had not connected after {long}"
            advice = (
                "Check that all ranks use the same address and world size and can reach that "
                "address, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
            )
        return self._case("rendezvous", absent, summary, details[: 2 * _MOST_WAITS], advice)

    def _case(
        self,
        kind: IncidentKind,
        culprits: list[int],
        summary: str,
        where: list[str] | None = None,
        advice: str = "",
    ) -> Case:
        clues = [c for c in self.attempt.clues() if c.rank in culprits or not culprits]
        details = self._waiters(culprits) if where is None else where
        details += self._about(culprits, clues)
        first = self.findings.get(min(culprits or self.findings, default=0))
        frames = stacks.main_frames(first)[:_EXCERPT_FRAMES]
        excerpt = (
            [f"rank {first.rank}'s stack:", *map(stacks.frame_line, frames)]
            if first and frames
            else []
        )
        paragraphs = stacks.grouped(self.findings.values(), culprits)
        quotes = [self._quote(rank) for rank in culprits[:_MOST_QUOTED]]
        return Case(
            kind,
            culprits,
            self.attempt.running_step(culprits),
            summary,
            details=tuple(details),
            excerpt=tuple(excerpt),
            evidence=(self._standings(), *paragraphs[:_MOST_STACKS], *filter(None, quotes)),
            advice=(advice,) if advice else (),
            causes=tuple(dict.fromkeys(self.causes[clue.cause] for clue in clues)),
            stacks="\n\n".join([self._standings(), *paragraphs]),
        )

    def overview(self) -> str:
        return "\n\n".join([self._standings(), *stacks.grouped(self.findings.values())])

    def _place(self, ranks: list[int], lead: str = " in") -> str:
        places = {stacks.place_of(self.findings.get(rank)) for rank in ranks}
        return f"{lead} {place}" if len(places) == 1 and (place := places.pop()) else ""

    def _waiters(self, culprits: list[int]) -> list[str]:
        waiting: dict[str, list[int]] = {}
        for rank, wait in self.blame.waits.items():
            if rank not in culprits:
                waiting.setdefault(_named(wait), []).append(rank)
        whom = "" if not culprits else " for it" if len(culprits) == 1 else " for them"
        return [f"{_are(r)} waiting{whom} in {name}" for name, r in waiting.items()][:_MOST_WAITS]

    def _about(self, culprits: list[int], clues: list[Clue]) -> list[str]:
        lines = [f"rank {clue.rank} logged: {clue.line}" for clue in clues[:_MOST_QUOTED]]
        if not culprits:
            return [*lines, UNDECIDED]
        rank, finding = culprits[0], self.findings.get(culprits[0])
        if self.blame.reason and self.blame.culprits == culprits and not clues:
            lines.append(f"rank {rank} is the likeliest: {self.blame.reason}")
        for place, process in enumerate(finding.processes if finding else ()):
            if process.state and (place or process.state != "stopped"):
                who = f"its child {process.name} (pid {process.pid})" if place else f"rank {rank}"
                lines.append(", ".join(filter(None, [f"{who} is {process.state}", process.note])))
        if finding and finding.mute and not finding.processes[0].state:
            lines.append(f"no other Python thread of rank {rank} can run: it holds the GIL")
        return lines if clues else lines + last_logged(rank, self._last_lines(rank))

    def _last_lines(self, rank: int) -> list[str]:
        source = self.findings.get(rank) or self.attempt.exits.get(rank)
        return list(source.last_lines) if source else []

    def _quote(self, rank: int) -> str:
        lines = self._last_lines(rank)
        return "\n  ".join([f"rank {rank}'s last lines:", *lines]) if lines else ""

    def _standings(self) -> str:
        """Each rank's phase, step and last collective."""
        standings: dict[str, list[int]] = {}
        for rank, at in self.attempt.live_by_rank().items():
            parts = ["its script has ended" if at.returned else at.phase_name()]
            finding, step = self.findings.get(rank), step_of(at)
            if step is not None:
                parts.append(f"at step {step}")
            elif finding and finding.optimizer_steps:
                parts.append(f"optimizer steps: {finding.optimizer_steps}")
            if at.compiling:
                parts.append("compiling")
            if finding and finding.waits_in:
                how = "its GPU has not started" if finding.waits_in.queued else "waiting in"
                parts.append(f"{how} {_named(finding.waits_in)}")
            elif finding and finding.last:
                parts.append(f"last finished {_named(finding.last)}")
            standings.setdefault(", ".join(parts), []).append(rank)
        for rank, exited in self.attempt.exits.items():
            standings.setdefault(describe_exit(exited.code), []).append(rank)
        return "\n".join(f"{format_ranks(ranks)}: {text}" for text, ranks in standings.items())


def _are(ranks: list[int]) -> str:
    return f"{format_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"


def _named(wait: Collective) -> str:
    number = f" #{wait.number}" if wait.number else ""
    shapes = f" of {shorten(wait.shapes, 60)}" if wait.shapes else ""
    group = f" among {format_ranks(wait.members)}" if wait.members else ""
    return f"{wait.name}{number}{shapes}{group}"
