"""A job's checkpoints, as its ranks see them: by which way a commit is checked and stored."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from elaunch import frameworks
from elaunch.checkpoint import errors, fencing, pipeline, saving, step_folders
from elaunch.checkpoint.flatten import FlatTree, flatten_tree
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.manifest import Manifest, Origin
from elaunch.checkpoint.pruning import Pruner, RetentionPolicy
from elaunch.checkpoint.saving import commit_step
from elaunch.checkpoint.storage import open_folder
from elaunch.checkpoint.tree_nodes import PerRank
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import SAVING, Saved, WorldSizeBounds
from elaunch.protocol.plan import RankContext
from elaunch.snapshots import copying
from elaunch.snapshots.client import SnapshotClient
from elaunch.snapshots.image import SnapshotMetadata
from elaunch.worker import metrics as metric_values
from elaunch.worker import rng
from elaunch.worker.finite_check import FiniteCheck
from elaunch.worker.link import AgentLink, mark_fatal, mark_in_save
from elaunch.worker.outage import RETRY_PAUSE, StoreOutage
from elaunch.worker.restoring import Restorer, Resumption


class Checkpointer:
    """Every method is called by all ranks, in the same order."""

    def __init__(self, rank_context: RankContext, group: Group, link: AgentLink) -> None:
        self.stored_step: int | None = None
        self._skipped = rank_context.retry_plan.skip
        self.finite_check = FiniteCheck(group, link, rank_context.run.checkpoint.allow_non_finite)
        self._run, self._attempt, self._group, self._link = (
            rank_context.run,
            rank_context.attempt,
            group,
            link,
        )
        settings = rank_context.run.checkpoint
        if rank_context.run.unshared:
            raise UsageError(rank_context.run.unshared)
        self._root = open_folder(settings.url)
        self._pruner = Pruner(self._root, RetentionPolicy.of(settings))
        self._saves = 0
        self._has_saved = False
        self._claim = fencing.AttemptClaim(
            self._root, rank_context.run.generation, rank_context.attempt
        )
        self._outage = StoreOutage(settings.max_outage, group, link)
        self._snapshots = (
            SnapshotClient(rank_context, group, link.page, link.warn_once)
            if rank_context.snapshot_server
            else None
        )
        self._restorer = Restorer(
            rank_context, group, link, self._claim, self._outage, self._snapshots
        )
        self._given_up = 0
        self._is_tied = False  # to its world size, as the supervisor has been told

    def take_over(self) -> str | None:
        """In place of `restore`. Says where there would have been something to resume from."""
        return self._restorer.take_over()

    def restore(self, like: Any) -> Resumption | None:
        if resumed := self._restorer.restore(like):
            self.finite_check.infinities, self.finite_check.clean_step = (
                resumed.infinities,
                resumed.step,
            )
            self._skipped = resumed.skipped
            self.stored_step = resumed.step if resumed.is_stored else None
        return resumed

    def check(self, step: int, state: Any) -> None:
        """Raises NonFinite if `state`, after `step` steps, could not be stored as good."""
        if self.finite_check.enabled:
            with self._stalling(state), self._refusals(step), self._saving():
                self.finite_check.check(self._group.together(lambda: self._outline(state, None)))
            self.finite_check.clean_step = step

    def offer_snapshot(self, step: int, state: Any, metrics: dict[str, Any], wanted: bool) -> None:
        """For a commit that is not stored. A snapshot that is `wanted` is taken if it can be."""
        if wanted:
            with self._stalling(state), self._refusals(step):
                self._snapshot(step, state, metrics, due=False)
        elif self._given_up != self._link.page.given_up and self._snapshots:
            self._given_up = self._link.page.given_up
            self._snapshots.let_go(step)

    def store(
        self, step: int, state: Any, metrics: dict[str, Any], required: bool, fresh: bool = True
    ) -> float:
        """Store a step and return the seconds that training waited for it.

        A `fresh` commit goes by way of a snapshot, if there is room. Only with `required` is it
        stored by the time this returns.

        If the store fails, the save is dropped with a warning, or if `required` tried again, until
        the outage has outlasted `checkpoint.max_outage`.
        """
        started, size = time.monotonic(), None
        with self._stalling(state):
            if self._snapshots:
                with self._refusals(step), self._saving():
                    wanted = fresh and not self._outage.is_on
                    if wanted and self._snapshot(step, state, metrics, due=True) and not required:
                        return time.monotonic() - started
                    if self._snapshots.drain(step):
                        self.stored_step = step
                        return time.monotonic() - started
            if step != self.stored_step and (required or not self._outage.is_resting()):
                size = self._try_to_store(step, state, metrics, required)
                while required and size is None:
                    time.sleep(RETRY_PAUSE)
                    size = self._try_to_store(step, state, metrics, required)
        seconds = time.monotonic() - started
        if self._group.leads:
            self._link.send(Saved(step, seconds, size))
        return seconds

    def store_restored(self, step: int, state: Any) -> None:
        """A loop's last step came from memory. What follows the loop may read it from storage."""

        def is_stored() -> bool:
            with contextlib.suppress(errors.StorageError):
                return step in step_folders.committed_steps(self._root)
            return False

        assert self._snapshots
        with self._stalling(state), self._saving():
            self._snapshots.drain()
            stored = self._group.lead(is_stored, bool)
        if not stored:
            self.store(step, state, {}, required=True, fresh=False)

    def forget_snapshots(self, state: Any) -> None:
        """They do not show that the run was finished, so a restart from one would train on."""
        if self._snapshots:
            with self._stalling(state), self._saving():
                # One rank may be steps ahead of another that is about to fail.
                self._group.together(lambda: None)
                self._snapshots.drain(forget=True)

    def mark_finished(self, steps: int | None) -> None:
        """Record that the stored step ends the run, although the loop had further to go."""
        if self.stored_step is not None:
            folder = self._root / step_folders.step_name(self.stored_step)
            self._group.lead(lambda: step_folders.mark_finished(folder, steps), None)

    def unmark_finished(self) -> None:
        if self.stored_step is not None:
            folder = self._root / step_folders.step_name(self.stored_step)
            self._group.lead(lambda: folder.remove(step_folders.FINISHED), None)

    def _try_to_store(
        self, step: int, state: Any, metrics: dict[str, Any], required: bool
    ) -> int | None:
        started = time.monotonic()
        try:
            with self._refusals(step), self._saving():
                size = self._write(step, state, metrics)
        except errors.StorageError as error:
            self._outage.note_failure(f"step {step} was not stored", error, started, required)
            return None
        self.stored_step, self._has_saved = step, True
        self._outage.end()
        self.finite_check.clean_step = step
        if self._snapshots:
            self._snapshots.note_direct_save()
        return size

    @contextlib.contextmanager
    def _refusals(self, step: int) -> Iterator[None]:
        try:
            yield
        except errors.NonFinite as error:
            self.finite_check.report(error, step)
        except Exception as error:
            # Replicas that drift apart after a good save are a fault that a rollback may cure.
            refused = isinstance(error, errors.ReplicaMismatch | TypeError)
            if (refused and not self._replicas_proven()) or isinstance(error, errors.Superseded):
                mark_fatal(error)
            mark_in_save(error)
            raise

    def _write(self, step: int, state: Any, metrics: dict[str, Any]) -> int:
        self._saves += 1
        folder = self._root / step_folders.step_name(step)
        author = step_folders.SaveId(self._run.generation, self._attempt, self._saves)

        def commit(stored: Manifest) -> None:
            label = self._label(step, metrics)
            try:
                warning = commit_step(self._root, self._pruner, author, label.apply_to(stored))
            except errors.Superseded:
                saving.discard(folder, author.prefix)
                raise
            if warning:
                self._link.log(warning, warning=True)

        self._group.lead(self._claim.make, None)
        outline = self._group.together(lambda: self._outline(state, self._extras()))
        vet = self.finite_check.validate if self.finite_check.enabled else None
        return saving.save_tree(outline, folder, author.prefix, self._group, commit, vet)

    @pipeline.gc_paused()
    def _snapshot(self, step: int, state: Any, metrics: dict[str, Any], due: bool) -> bool:
        assert self._snapshots
        if due:  # all ranks count these alike; any other snapshot, some may miss
            self._saves += 1
        began = time.monotonic()
        label = self._label(step, metrics) if self._snapshots.is_first else None
        outline, per_node = self._outline(state, self._extras()), self._snapshots.per_node
        layout = copying.layout_of(outline, self._group.size, per_node, label)
        proven, spent = self._replicas_proven(), time.monotonic() - began
        return self._snapshots.take(step, layout, due=due, proven=proven, spent=spent)

    def _extras(self) -> dict[str, Any]:
        return {"streams": PerRank(rng.capture()), "infinities": self.finite_check.infinities}

    def _outline(self, state: Any, extras: dict[str, Any] | None) -> FlatTree:
        outline, group = flatten_tree(state, self._group.rank, extras), self._group
        if outline.is_tied and group.leads and not self._is_tied:
            self._is_tied, why = True, "its state has a PerRank that may not be reset"
            self._link.send(WorldSizeBounds(group.size, group.size, why))
        return outline

    def _label(self, step: int, metrics: dict[str, Any]) -> SnapshotMetadata:
        run, values = self._run, metric_values.read(metrics).items()
        finite = {name: value if math.isfinite(value) else None for name, value in values}
        origin = Origin(
            run.id, run.generation, self._attempt, self._group.size, run.experiment, finite
        )
        skipped = sorted(each for each in self._skipped if each < step)
        allowance = self.finite_check.allowance() if self.finite_check.enabled else None
        return SnapshotMetadata(step, self._saves, origin, skipped, allowance, self._group.rank)

    def _replicas_proven(self) -> bool:
        return self._has_saved or self._link.page.snapshot_step > 0

    def _saving(self) -> contextlib.AbstractContextManager[None]:
        return self._link.phase(SAVING, self._run.timeouts.checkpoint)

    @contextlib.contextmanager
    def _stalling(self, state: Any) -> Iterator[None]:
        if self._snapshots:
            self._snapshots.finish_copy()
        # Python runs ahead of the devices. That wait belongs to the step, not to the save.
        for framework in frameworks.imported():
            framework.wait_for_devices(state)
        began = time.monotonic()
        try:
            yield
        finally:
            self._link.page.add_saving(time.monotonic() - began)
