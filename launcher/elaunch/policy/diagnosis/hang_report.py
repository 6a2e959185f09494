"""Writes the diagnosis of a stalled attempt: its summary, details, evidence and advice."""

from dataclasses import dataclass, replace

from elaunch.policy.attempt import Attempt, step_of
from elaunch.policy.diagnosis import exit_blame, wait_text
from elaunch.policy.diagnosis.deadlines import Deadline
from elaunch.policy.diagnosis.desync import Desync
from elaunch.policy.diagnosis.diagnosis import UNDECIDED, Diagnosis, last_logged
from elaunch.policy.diagnosis.hang_blame import HangBlame, Inspections
from elaunch.policy.diagnosis.rank_differences import minority
from elaunch.protocol import stacks
from elaunch.protocol.diagnostics import ActiveException, Cause, LogMatch, matching
from elaunch.protocol.events import IncidentKind, Stage
from elaunch.protocol.exit_codes import describe_exit
from elaunch.protocol.text import format_duration, format_ranks, shorten

_MAX_WAITS, _MAX_STACKS, _MAX_QUOTED, _EXCERPT_FRAMES = 4, 12, 4, 8
_MAX_EXCEPTIONS, _MAX_RANK_SUMMARY = 2, 8000


@dataclass(frozen=True)
class HangReport:
    """One inspection and its blame, with a method for each kind of diagnosis."""

    attempt: Attempt
    inspections: Inspections
    blame: HangBlame
    causes: dict[str, Cause]

    @property
    def at_rendezvous(self) -> bool:
        return any(at.stage is Stage.RENDEZVOUS for at, _ in self.attempt.workers.live())

    def suspicion(self, idle: float) -> Diagnosis:
        duration, culprits = format_duration(round(idle)), self.blame.culprits
        if self.at_rendezvous:
            return self._rendezvous(duration)
        if self.blame.cycle:
            return self._cycle(duration)
        who = f"{self._who(culprits)} made no" if culprits else "no rank made"
        return self._diagnosis(
            "hang", culprits, f"{who} progress for {duration}{self._place(culprits)}"
        )

    def past_deadline(self, deadline: Deadline) -> Diagnosis:
        duration = f"{format_duration(deadline.seconds)} ({deadline.source})"
        culprits = self.blame.culprits
        if self.at_rendezvous:
            return self._rendezvous(duration)
        if explained := self._explained(duration):
            return explained
        summary = f"no rank made progress for {duration}"
        if culprits:
            summary = f"{self._who(culprits)} hung{self._place(culprits)} for {duration}"
        setting = deadline.source if deadline.source.startswith("timeouts.") else "that timeout"
        advice = (
            "Start at the top of the culprit's stack, and at those of its children. If it was only "
            f"slow, raise {setting}, or declare the work with job.phase."
        )
        return self._diagnosis("hang", culprits, summary, advice=advice)

    def timed_out(self, idle: float, rank: int, line: str) -> Diagnosis:
        """The script's or the framework's own timeout expired before elaunch's deadline."""
        duration, culprits = format_duration(round(idle)), self.blame.culprits
        summary = f"{self._who(culprits)} hung{self._place(culprits)} for {duration}"
        advice = (
            "Start at the top of the culprit's stack, and at those of its children. If it was only "
            "slow, raise the timeout that the script gives its process group."
        )
        diagnosis = self._explained(duration) or self._diagnosis(
            "hang", culprits, summary, advice=advice
        )
        return replace(
            diagnosis, details=(*diagnosis.details, f"rank {rank} then timed out: {line}")
        )

    def frozen(self, ranks: list[int], seconds: float) -> Diagnosis:
        summary = (
            f"{self._who(ranks)} stayed stopped by a signal for {format_duration(seconds)}"
            f"{self._place(ranks, ', in')}"
        )
        advice = "Find what sent it SIGSTOP. To stop ranks yourself, set timeouts.on_expiry=warn."
        return self._diagnosis("hang", ranks, summary, advice=advice)

    def logged(self, match: LogMatch, then: str) -> Diagnosis:
        cause = self.causes[match.cause]
        summary = f"{self._who([match.rank])} logged signs of {match.cause}, and {then}"
        kind = "hang" if cause.kind == "crash" else cause.kind
        diagnosis = self._diagnosis(kind, [match.rank], summary + self._place([match.rank]))
        if match.passed:
            details = (f"rank {match.rank} logged: {match.line}", *diagnosis.details)
            diagnosis = replace(diagnosis, details=details, causes=(cause, *diagnosis.causes))
        return replace(diagnosis, signature=match.cause)

    def desync(self, found: Desync) -> Diagnosis:
        involved = {rank for ranks in found.operations.values() for rank in ranks}
        if raised := [rank for rank in self.blame.raised if rank in involved]:
            return self._unwinding(raised)
        culprits, summary = found.culprits, "ranks are in different collectives"
        if culprits:
            summary = f"{self._who(culprits)} went into another collective than the rest"
        where = [
            f"{wait_text.are(ranks)} in {wait_text.named(wait)}"
            f"{self._place(ranks, ', called from')}"
            if found.current
            else f"{wait_text.listed(ranks)} called {wait_text.named(wait)}"
            for wait, ranks in found.operations.items()
        ][:_MAX_WAITS]
        if found.reason:
            where.append(f"rank {culprits[0]} is the most likely culprit: {found.reason}")
        advice = (
            "Every rank must make the same collectives in the same order, with the same shapes. "
            "Look for a branch on the rank or on the data, and for loaders of unequal length."
        )
        return self._diagnosis("desync", culprits, summary, where, advice)

    def silent_exit(self) -> Diagnosis:
        culprits = self.blame.culprits
        summary = f"{self._who(culprits)} ended with no error while others needed it"
        diagnosis = self._diagnosis("silent-exit", culprits, summary)
        exited = self.attempt.workers.exits.get(culprits[0])
        return replace(diagnosis, log=exited.log if exited else None)

    def _explained(self, duration: str) -> Diagnosis | None:
        """Returns the diagnosis of a stall that has a more exact cause than a hung rank."""
        if self.blame.culprits and set(self.blame.raised).issuperset(self.blame.culprits):
            return self._unwinding(self.blame.culprits)
        return self._cycle(duration) if self.blame.cycle else None

    def _cycle(self, duration: str) -> Diagnosis:
        cycle, waits = self.blame.cycle, self.blame.waits
        names = " and ".join(list(dict.fromkeys(waits[rank].name for rank in cycle))[:_MAX_WAITS])
        summary = f"{self._who(sorted(cycle))} waited for each other in {names} for {duration}"
        where = [
            f"rank {rank} is waiting for rank {awaited} in {wait_text.named(waits[rank])}"
            f"{self._place([rank], ', called from')}"
            for rank, awaited in zip(cycle[:_MAX_WAITS], [*cycle[1:], cycle[0]], strict=False)
        ]
        if rest := cycle[_MAX_WAITS:]:
            where.append(f"the cycle goes on through {wait_text.listed(rest)}, to rank {cycle[0]}")
        if outside := waits.keys() - set(cycle):
            where.append(f"{wait_text.are(outside)} waiting too")
        advice = (
            "None of these ranks can go on. Look for a send or a receive that one of them skipped "
            "or made in another order; batch_isend_irecv lets both sides send first. If a send and "
            "its receive are both there, check their tags and groups, and then the network."
            if any(waits[rank].p2p for rank in cycle)
            else "Ranks that share several groups must use those groups in the same order."
        )
        return self._diagnosis("hang", sorted(cycle), summary, where, advice)

    def _unwinding(self, culprits: list[int]) -> Diagnosis:
        rank = culprits[0]
        error, wait = self.inspections[rank].exception, self.blame.waits.get(rank)
        assert error is not None
        call = wait_text.named(wait) if wait else "destroy_process_group"
        where = [
            f"while it handles that, rank {rank} is stuck in {call}"
            f"{self._place([rank], ', called from')}",
            *self._waiters(culprits),
        ]
        advice = (
            "Fix that exception. Also keep collectives out of `finally`, `except` and `__exit__`: "
            "the other ranks do not get there, so the error turns into a hang."
        )
        known = matching(self.causes.values(), error.summary)
        kind: IncidentKind = next((cause.kind for cause in known if cause.kind != "crash"), "crash")
        summary = f"{self._who([rank])} raised {error.summary}"
        diagnosis = self._diagnosis(kind, culprits, summary, where, advice, explained=rank)
        return replace(
            diagnosis,
            excerpt=tuple(error.traceback.splitlines()[-_EXCERPT_FRAMES:]),
            causes=tuple(dict.fromkeys([*known, *diagnosis.causes])),
            signature=exit_blame.signature_of(error.summary),
        )

    def _rendezvous(self, duration: str) -> Diagnosis:
        statuses = self.attempt.workers.statuses()
        arrived = {rank for at, ranks in statuses if at.stage >= Stage.RENDEZVOUS for rank in ranks}
        absent = sorted(set(range(self.attempt.world_size)) - arrived)
        tried: dict[str, list[int]] = {}
        for rank, address in self.attempt.workers.rendezvous_addresses.items():
            tried.setdefault(address, []).append(rank)
        details = [f"{format_ranks(ranks)} arrived, at {at}" for at, ranks in tried.items()]
        places: dict[str, list[int]] = {}
        for rank in absent:
            places.setdefault(self._place([rank]) or " still starting", []).append(rank)
        details += [f"{wait_text.are(ranks)}{place}" for place, ranks in places.items()]
        if absent:
            summary = f"{self._who(absent)} had not come to the rendezvous after {duration}"
            advice = (
                "See where the missing ranks are. If they are only slow, raise timeouts.rendezvous."
            )
        else:
            absent = minority(tried.values())
            summary = f"all ranks came to the rendezvous, and had not connected after {duration}"
            advice = (
                "Check that all ranks use the same address and world size and can reach that "
                "address, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
            )
        return self._diagnosis("rendezvous", absent, summary, details[: 2 * _MAX_WAITS], advice)

    def _diagnosis(
        self,
        kind: IncidentKind,
        culprits: list[int],
        summary: str,
        where: list[str] | None = None,
        advice: str = "",
        explained: int | None = None,  # a rank whose exception the summary has
    ) -> Diagnosis:
        blamed = set(culprits)
        log_matches = [
            match
            for match in self.attempt.workers.log_matches()
            if match.rank in blamed or not culprits
        ]
        details = self._waiters(culprits) if where is None else where
        exceptions = self._exceptions(culprits)
        details += [
            f"{wait_text.are(ranks)} still handling {error.summary}"
            for error, ranks in exceptions
            if explained not in ranks
        ]
        details += self._culprit_details(culprits, log_matches)
        tracebacks = [
            f"{wait_text.are(ranks)} still handling this exception:\n{error.traceback.rstrip()}"
            for error, ranks in exceptions
        ]
        first = self.inspections.get(min(culprits or self.inspections, default=0))
        frames = stacks.main_frames(first)[:_EXCERPT_FRAMES]
        excerpt = (
            [f"rank {first.rank}'s stack:", *map(stacks.frame_line, frames)]
            if first and frames
            else []
        )
        paragraphs = [*tracebacks, *stacks.grouped(self.inspections.values(), culprits)]
        quotes = [self._quote(rank) for rank in culprits[:_MAX_QUOTED]]
        ranks = self._rank_summary()
        # In a pipeline each rank has a line of its own, which would leave no room for the stacks.
        brief = shorten(ranks, _MAX_RANK_SUMMARY)
        return Diagnosis(
            kind,
            culprits,
            self.attempt.workers.running_step(culprits),
            summary,
            details=tuple(details),
            excerpt=tuple(excerpt),
            evidence=(brief, *paragraphs[:_MAX_STACKS], *filter(None, quotes)),
            advice=(advice,) if advice else (),
            causes=tuple(dict.fromkeys(self.causes[match.cause] for match in log_matches)),
            stacks="\n\n".join([ranks, *paragraphs]),
        )

    def overview(self) -> str:
        return "\n\n".join([self._rank_summary(), *stacks.grouped(self.inspections.values())])

    def _who(self, ranks: list[int]) -> str:
        return self.attempt.describe_ranks(ranks)

    def _place(self, ranks: list[int], lead: str = " in") -> str:
        places = {stacks.place_of(self.inspections.get(rank)) for rank in ranks}
        return f"{lead} {place}" if len(places) == 1 and (place := places.pop()) else ""

    def _waiters(self, culprits: list[int]) -> list[str]:
        return wait_text.chain(self.blame.waits, culprits, self.attempt.world_size)

    def _exceptions(self, culprits: list[int]) -> list[tuple[ActiveException, list[int]]]:
        """Returns the exceptions that ranks are still handling, the culprits' first."""
        found: dict[str, tuple[ActiveException, list[int]]] = {}
        for rank in dict.fromkeys([*culprits, *sorted(self.inspections)]):
            if (inspection := self.inspections.get(rank)) and (error := inspection.exception):
                signature = exit_blame.signature_of(error.summary)
                found.setdefault(signature, (error, []))[1].append(rank)
        return list(found.values())[:_MAX_EXCEPTIONS]

    def _culprit_details(self, culprits: list[int], log_matches: list[LogMatch]) -> list[str]:
        lines = [f"rank {match.rank} logged: {match.line}" for match in log_matches[:_MAX_QUOTED]]
        if not culprits:
            return [*lines, UNDECIDED]
        rank, inspection = culprits[0], self.inspections.get(culprits[0])
        if self.blame.reason and self.blame.culprits is culprits and not log_matches:
            lines.append(f"rank {rank} is the most likely culprit: {self.blame.reason}")
        for place, process in enumerate(inspection.processes if inspection else ()):
            if process.state and (place or process.state != "stopped"):
                who = f"its child {process.name} (pid {process.pid})" if place else f"rank {rank}"
                lines.append(", ".join(filter(None, [f"{who} is {process.state}", process.note])))
        if inspection and inspection.unresponsive and not inspection.processes[0].state:
            lines.append(f"no other Python thread of rank {rank} can run: it holds the GIL")
        return lines if log_matches else lines + last_logged(rank, self._last_lines(rank))

    def _last_lines(self, rank: int) -> list[str]:
        source = self.inspections.get(rank) or self.attempt.workers.exits.get(rank)
        return list(source.last_lines) if source else []

    def _quote(self, rank: int) -> str:
        lines = self._last_lines(rank)
        return "\n  ".join([f"rank {rank}'s last lines:", *lines]) if lines else ""

    def _rank_summary(self) -> str:
        """Lists each rank's phase, step and last collective."""
        by_text: dict[str, list[int]] = {}
        for rank, at in self.attempt.workers.live_by_rank().items():
            parts = ["its script has ended" if at.returned else at.phase_name()]
            inspection, step = self.inspections.get(rank), step_of(at)
            if step is not None:
                parts.append(f"at step {step}")
            elif inspection and inspection.optimizer_steps:
                parts.append(f"optimizer steps: {inspection.optimizer_steps}")
            if at.compiling:
                parts.append("compiling")
            if inspection and inspection.waits_in:
                how = "its GPU has not started" if inspection.waits_in.queued else "waiting in"
                parts.append(f"{how} {wait_text.named(inspection.waits_in)}")
            elif inspection and inspection.last:
                parts.append(f"last finished {wait_text.named(inspection.last)}")
            by_text.setdefault(", ".join(parts), []).append(rank)
        for rank, exited in self.attempt.workers.exits.items():
            by_text.setdefault(describe_exit(exited.code), []).append(rank)
        return "\n".join(f"{format_ranks(ranks)}: {text}" for text, ranks in by_text.items())
