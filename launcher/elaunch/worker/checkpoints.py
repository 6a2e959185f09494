"""A job's checkpoints, as its ranks see them: restoring, storing, and riding out a sick store."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from elaunch.checkpoint import claims, errors, loading, nodes, pipeline, saving, series
from elaunch.checkpoint.committing import commit_step
from elaunch.checkpoint.fitting import Build, Fitter
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.manifest import Manifest, Origin
from elaunch.checkpoint.marks import PerRank
from elaunch.checkpoint.outline import Outline, outline_of
from elaunch.checkpoint.pruning import Keep, Pruner
from elaunch.checkpoint.snapshot import copying
from elaunch.checkpoint.snapshot.contents import Label
from elaunch.checkpoint.storage import Folder, open_folder
from elaunch.entries import FROM_MEMORY
from elaunch.errors import UsageError
from elaunch.events import RESTORING, SAVING, Bounded, Restored, Saved
from elaunch.plan import Seat
from elaunch.text import format_duration
from elaunch.worker import metrics as metric_values
from elaunch.worker import streams
from elaunch.worker.health import Health
from elaunch.worker.link import Link, give_up, mark_in_save
from elaunch.worker.loop import wait_for_devices
from elaunch.worker.snapshots import Snapshots

_RETRY_PAUSE = 2.0
_REST_FACTOR = 5  # after a failed save, train this many times as long before trying again

_Builds: TypeAlias = tuple[Build, Build, Build]  # the state, the random streams, the infinities
_Fit: TypeAlias = Callable[[Folder, Manifest, Fitter], _Builds]


@dataclass(frozen=True)
class Resumption:
    state: Any
    step: int
    streams: dict[str, Any] | None
    finish: series.Finish | None
    from_memory: bool


@dataclass(frozen=True)
class _Found:
    manifest: Manifest
    builds: _Builds
    source: str
    finish: series.Finish | None = None
    from_peers: bool = False


class Checkpoints:
    """Every method is called by all ranks, in the same order."""

    def __init__(self, seat: Seat, group: Group, link: Link) -> None:
        self.stored_step: int | None = None
        self.skipped = seat.focus.skip
        self.health = Health(group, link, seat.run.checkpoints.allow_non_finite)
        self._run, self._attempt, self._group, self._link = seat.run, seat.attempt, group, link
        self._settings = settings = seat.run.checkpoints
        if seat.run.unshared:
            raise UsageError(seat.run.unshared)
        self._root = open_folder(settings.url)
        self._pruner = Pruner(self._root, Keep.of(settings))
        self._saves = 0
        self._claimed = False
        self._has_saved = False
        self._down_since: float | None = None
        self._rest_until = 0.0
        self._snapshots = Snapshots(seat, group) if seat.keeper else None
        self._snapshot_step = seat.snapshot  # until it has been restored
        self._given_up = 0
        self._is_tied = False  # to its world size, as the supervisor has been told

    def take_over(self) -> str | None:
        """Take the folder over, and say where there is something to resume from."""

        def has_steps() -> bool:
            # First, so that no earlier attempt commits a step after the one that we resume from.
            # A full store can still be resumed from, and the first save claims it again.
            with contextlib.suppress(errors.StorageError):
                self._claim()
            return bool(series.committed_steps(self._root))

        if self._snapshot_step is not None:
            return FROM_MEMORY
        has_own = self._group.lead(has_steps, bool)
        return self._settings.url if has_own else self._settings.start_from

    def restore(self, like: Any) -> Resumption | None:
        """Waits for a store that is down, as long as `checkpoint.max_outage` allows."""
        while True:
            started = time.monotonic()
            try:
                resumption = self._restore(like)
            except errors.StorageError as error:
                self._note_outage("nothing could be restored", error, started, insist=True)
                time.sleep(_RETRY_PAUSE)
            else:
                self._down_since = None
                return resumption

    def _claim(self) -> None:
        if not self._claimed:
            claims.claim_attempt(self._root, self._run.generation, self._attempt)
            self._claimed = True

    def _restore(self, like: Any) -> Resumption | None:
        def fit(folder: Folder, stored: Manifest, fitter: Fitter) -> _Builds:
            extras = dict(nodes.children(stored.extras))
            ranks = dict(nodes.children(extras.get("streams")))
            # A rank that the stored run did not have keeps the streams that its script seeded.
            return (
                fitter.fit(stored.tree, like),
                fitter.fit(ranks.get(str(self._group.rank)), None),
                fitter.fit(extras.get("infinities"), None),
            )

        with self._link.phase(RESTORING, self._run.timeouts.checkpoint), _lasting_errors():
            found = self._from_memory(fit) or self._from_storage(fit)
            if found is None:
                return None
            state, random_streams, self.health.infinities = (build() for build in found.builds)
        self.health.clean_step = step = found.manifest.step or 0
        self.skipped |= frozenset(found.manifest.skipped)
        if self._group.leads:
            self._link.send(Restored(step, found.source, self.skipped, from_peers=found.from_peers))
            if self._link.seat is None:
                self._link.say(f"resumed from step {step} ({found.source})")
        return Resumption(state, step, random_streams, found.finish, found.source == FROM_MEMORY)

    def _from_memory(self, fit: _Fit) -> _Found | None:
        """It does not touch the store, so a restart does not wait for one that is slow or down."""
        step, self._snapshot_step = self._snapshot_step, None
        if self._snapshots is None or step is None:
            return None
        try:
            with self._snapshots.recall() as found:
                loaded = loading.load(lambda: (found.folder, found.manifest), self._group, fit)
                return _Found(*loaded, FROM_MEMORY, from_peers=found.from_peers)
        except (errors.NoCheckpoint, errors.DamagedCheckpoint) as error:
            self._snapshots.drain(forget=True)
            text = f"the snapshot of step {step} is of no use: {error}"
            if isinstance(error, errors.DamagedCheckpoint):
                raise RuntimeError(text) from None  # part of the state is overwritten by now
            if self._group.leads:
                self._link.say(text, warning=True)
            return None

    def _from_storage(self, fit: _Fit) -> _Found | None:
        def fit_a_step(folder: Folder, stored: Manifest, fitter: Fitter) -> _Builds:
            if own and stored.step != series.step_of(folder):
                held = "no job's step" if stored.step is None else f"step {stored.step}"
                raise errors.DamagedCheckpoint(f"it holds {held}; see checkpoint.start_from")
            return fit(folder, stored, fitter)

        source = self.take_over()
        if source is None:
            return None
        own = source == self._settings.url
        loaded = loading.load_newest(open_folder(source), self._group, fit_a_step)
        finish = self._group.lead(lambda: self._settle(loaded, own), series.Finish | None)
        self.stored_step = loaded.manifest.step if own else None
        return _Found(loaded.manifest, loaded.fitted, str(loaded.folder), finish)

    def check(self, step: int, state: Any) -> None:
        """Raises NonFinite if `state`, after `step` steps, could not be stored as good."""
        if self.health.enabled:
            with self._stalling(state), self._refusals(step), self._saving():
                self.health.check(self._group.together(lambda: self._outline(state, None)))
            self.health.clean_step = step

    def offer(self, step: int, state: Any, metrics: dict[str, Any], wanted: bool) -> None:
        """For a commit that is not stored. A snapshot that is `wanted` is taken if it can be."""
        if wanted:
            with self._stalling(state), self._refusals(step):
                self._snapshot(step, state, metrics, due=False)
        elif self._given_up != self._link.page.given_up and self._snapshots:
            self._given_up = self._link.page.given_up
            self._snapshots.let_go(step)

    def store(
        self, step: int, state: Any, metrics: dict[str, Any], insist: bool, fresh: bool = True
    ) -> float:
        """Store a step and return the seconds that training waited for it.

        A `fresh` commit goes by way of a snapshot, if there is room. Only with `insist` is it
        stored by the time this returns.

        If the store fails, the save is dropped with a warning, or with `insist` tried again, until
        the outage has outlasted `checkpoint.max_outage`.
        """
        started, size = time.monotonic(), None
        with self._stalling(state):
            if self._snapshots:
                with self._refusals(step), self._saving():
                    wanted = fresh and self._down_since is None
                    if wanted and self._snapshot(step, state, metrics, due=True) and not insist:
                        return time.monotonic() - started
                    if self._snapshots.drain(step):
                        self.stored_step = step
                        return time.monotonic() - started
            if step != self.stored_step and (insist or not self._resting()):
                while (size := self._try_to_store(step, state, metrics, insist)) is None and insist:
                    time.sleep(_RETRY_PAUSE)
        seconds = time.monotonic() - started
        if self._group.leads:
            self._link.send(Saved(step, seconds, size))
        return seconds

    def store_restored(self, step: int, state: Any) -> None:
        """A loop's last step came from memory. What follows the loop may read it from storage."""

        def is_stored() -> bool:
            with contextlib.suppress(errors.StorageError):
                return step in series.committed_steps(self._root)
            return False

        assert self._snapshots
        with self._stalling(state), self._saving():
            self._snapshots.drain()
            stored = self._group.lead(is_stored, bool)
        if not stored:
            self.store(step, state, {}, insist=True, fresh=False)

    def forget_snapshots(self) -> None:
        """They do not show that the run was finished, so a restart from one would train on."""
        if self._snapshots:
            with self._stalling(None), self._saving():
                self._snapshots.drain(forget=True)

    def mark_finished(self, steps: int | None) -> None:
        """Record that the stored step ends the run, although the loop had further to go."""
        if self.stored_step is not None:
            folder = self._root / series.step_name(self.stored_step)
            self._group.lead(lambda: series.mark_finished(folder, steps), None)

    def unmark_finished(self) -> None:
        if self.stored_step is not None:
            folder = self._root / series.step_name(self.stored_step)
            self._group.lead(lambda: folder.remove(series.FINISHED), None)

    def _settle(self, loaded: loading.Loaded[Any], own: bool) -> series.Finish | None:
        # Only now, with a good one in hand: a folder left empty would start the run over.
        for folder, reason in loaded.damaged:
            kept = ""
            if own:
                claims.require_newest(self._root, self._run.generation, self._attempt)
                kept = f"; it is kept as {series.set_aside_damaged(self._root, folder).name}"
            self._link.say(f"passed over {folder}, which is damaged: {reason}{kept}", warning=True)
        return series.finish_of(loaded.folder) if own else None

    def _resting(self) -> bool:
        if self._down_since is None:
            return False
        return self._group.lead(lambda: time.monotonic() < self._rest_until, bool)

    def _try_to_store(
        self, step: int, state: Any, metrics: dict[str, Any], insist: bool
    ) -> int | None:
        started = time.monotonic()
        try:
            with self._refusals(step), self._saving():
                size = self._write(step, state, metrics)
        except errors.StorageError as error:
            self._note_outage(f"step {step} was not stored", error, started, insist)
            return None
        self.stored_step, self._has_saved, self._down_since = step, True, None
        self.health.clean_step = step
        if self._snapshots:
            self._snapshots.note_direct_save()
        return size

    @contextlib.contextmanager
    def _refusals(self, step: int) -> Iterator[None]:
        try:
            yield
        except errors.NonFinite as error:
            self.health.report(error, step)
        except Exception as error:
            # Replicas that drift apart after a good save are a fault that a rollback may cure.
            refused = isinstance(error, errors.ReplicaMismatch | TypeError)
            if (refused and not self._replicas_proven()) or isinstance(error, errors.Superseded):
                give_up(error)
            mark_in_save(error)
            raise

    def _note_outage(self, what: str, error: Exception, started: float, insist: bool) -> None:
        now, limit = time.monotonic(), self._settings.max_outage
        first = self._down_since is None
        self._down_since = since = started if self._down_since is None else self._down_since
        self._rest_until = now + _REST_FACTOR * (now - started)
        if self._group.lead(lambda: now - since > limit, bool):
            final = errors.StorageError(
                f"the store has been failing for {format_duration(limit)} "
                f"(checkpoint.max_outage): {error}"
            )
            give_up(final)
            raise final from None
        if self._group.leads and (first or not insist):
            outlook = "trying again" if insist else "training goes on"
            self._link.say(f"{what}: {error}; {outlook}", warning=True)

    def _write(self, step: int, state: Any, metrics: dict[str, Any]) -> int:
        self._saves += 1
        folder = self._root / series.step_name(step)
        author = series.Author(self._run.generation, self._attempt, self._saves)

        def commit(stored: Manifest) -> None:
            label = self._label(step, metrics)
            try:
                warning = commit_step(self._root, self._pruner, author, label.put_on(stored))
            except errors.Superseded:
                saving.discard(folder, author.prefix)
                raise
            if warning:
                self._link.say(warning, warning=True)

        self._group.lead(self._claim, None)
        outline = self._group.together(lambda: self._outline(state, self._extras()))
        vet = self.health.vet if self.health.enabled else None
        return saving.save_outline(outline, folder, author.prefix, self._group, commit, vet)

    @pipeline.collector_paused()
    def _snapshot(self, step: int, state: Any, metrics: dict[str, Any], due: bool) -> bool:
        assert self._snapshots
        self._saves += due  # on every rank alike, which those that are not due need not be
        began = time.monotonic()
        label = self._label(step, metrics) if self._snapshots.is_first else None
        outline, per_node = self._outline(state, self._extras()), self._snapshots.per_node
        layout = copying.layout_of(outline, self._group.size, per_node, label)
        proven, spent = self._replicas_proven(), time.monotonic() - began
        return self._snapshots.take(step, layout, due=due, proven=proven, spent=spent)

    def _extras(self) -> dict[str, Any]:
        return {"streams": PerRank(streams.capture()), "infinities": self.health.infinities}

    def _outline(self, state: Any, extras: dict[str, Any] | None) -> Outline:
        outline, group = outline_of(state, self._group.rank, extras), self._group
        if outline.is_tied and group.leads and not self._is_tied:
            self._is_tied, why = True, "its state has a PerRank that may not be reset"
            self._link.send(Bounded(group.size, group.size, why))
        return outline

    def _label(self, step: int, metrics: dict[str, Any]) -> Label:
        run, values = self._run, metric_values.read(metrics).items()
        finite = {name: value if math.isfinite(value) else None for name, value in values}
        origin = Origin(
            run.id, run.generation, self._attempt, self._group.size, run.experiment, finite
        )
        skipped = sorted(each for each in self.skipped if each < step)
        allowance = self.health.allowance() if self.health.enabled else None
        return Label(step, self._saves, origin, skipped, allowance, self._group.rank)

    def _replicas_proven(self) -> bool:
        return self._has_saved or self._link.page.snapshot_step > 0

    def _saving(self) -> contextlib.AbstractContextManager[None]:
        return self._link.phase(SAVING, self._run.timeouts.checkpoint)

    @contextlib.contextmanager
    def _stalling(self, state: Any) -> Iterator[None]:
        wait_for_devices(state)
        began = time.monotonic()
        try:
            yield
        finally:
            self._link.page.add_saving(time.monotonic() - began)


@contextlib.contextmanager
def _lasting_errors() -> Iterator[None]:
    """Only the store's own trouble may have passed by the next attempt."""
    try:
        yield
    except errors.CheckpointError as error:
        if not isinstance(error, errors.StorageError):
            give_up(error)
        raise
