"""A run's directory: its snapshots, kept weights, self-check records and origins."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from typing import Any, TypeVar

from .. import frameworks, storage
from ..errors import Error, Locked
from ..file import File, restoring_to
from ..format.descriptors import Compress
from ..format.folders import Folder
from ..format.loop_record import Origin, read_origins, refuse_if_pruned
from ..format.tensors import Source
from ..format.tree import KeyPath, map_leaves
from ..storage import Location
from . import history, snapshot_files, staging
from .checks import CheckFiles
from .coordinator import Coordinator, SavePlan, SingleProcess, Sources
from .directory import Directory
from .folders import Folders, FolderSave, is_saving
from .history import NOT_FINITE
from .kept import KeptWeights, Weights, list_kept
from .manager import Checkpoints
from .origins import has_applied, origin_at, origin_of_snapshot
from .resolve import Resolved, checkpoint_of, file_at, resolve, steps_with_weights
from .retention import Retention
from .runs import Runs, signs_of_a_run
from .standby import Standby
from .start_log import StartLog
from .status import rows_for

Result = TypeVar("Result")
NotFinite = Callable[[Mapping[int, Any]], list[str]]
"""Takes torch's tensors as they will be stored, by the live ones' addresses, and names any bad."""


class _State:
    """A tree as an object's state, which gets no warning of its tensors' attributes."""

    def __init__(self, tree: Any) -> None:
        self.state_dict = lambda: tree


class _WithTensors:
    """A plan that has further tensors copied aside, after its own."""

    def __init__(self, plan: SavePlan, tensors: Iterable[Any]) -> None:
        from ..frameworks.torch import as_live

        self.sources = (*plan.sources, *map(as_live, tensors))
        self.replicas, self.differing = plan.replicas, plan.differing


class RunDirectory(Checkpoints):
    """The checkpoints of a training run, with what only a run keeps. All ranks make every call.

    `counts_best` makes `keep_last` include the best snapshot, as far as the newest still stays.
    """

    _is_dated = True

    def __init__(
        self,
        location: Location,
        keep_last: int = 0,
        keep_every_hours: float | None = None,
        compress: Compress = False,
        incremental: bool = False,
        readonly: bool = False,
        *,
        background: bool = False,
        counts_best: bool = False,
        coordinator: Coordinator | None = None,
    ) -> None:
        self.name = storage.without_credentials(os.fspath(location))
        self.checks = CheckFiles(location, background=background)
        self.origins: tuple[Origin, ...] = ()
        """Where the run branched off or was taken back, oldest first."""
        self.not_finite: tuple[int, list[str]] | None = None
        """On the leader: the step and the bad tensors of the last snapshot, if it had any."""
        self._background = background
        self._kept: KeptWeights | None = None
        self._weights_follow = False
        """The kept weights are those that led to the snapshot which the run continues."""
        self._overwrites, self._preparing = False, threading.Lock()
        self._standby: Standby | None = None
        self.folders: Folders | None = None
        """On the leader that owns a local directory: the trainer's own files in it."""
        self.runs: Runs | None = None
        """On the leader that owns the directory: the other runs in it."""
        ranks = coordinator or SingleProcess()
        leaders = ranks.lead(lambda: self.name)
        if ranks.max(lambda: self.name != leaders):
            ranks.close()
            raise ValueError(
                "The ranks were given different snapshot directories. They train one model, and "
                "need one directory that all of them can reach."
            )
        retention = Retention(keep_last, keep_every_hours, counts_best)
        self._open(location, retention, compress, incremental, readonly, ranks)
        self.starts = StartLog(location, writes=self._release is not None)

    def _clean(self) -> None:
        self.runs = Runs(self._directory)
        super()._clean()
        self._kept = KeptWeights(self._directory)
        if self._directory.is_local:
            self.folders = Folders(self._directory)
            self.folders.settle()

    def _unlock(self) -> None:
        folders, self.folders = self.folders, None
        try:
            with suppress(OSError, Locked):  # The next owner does it.
                if folders is not None and self._owns:
                    self._directory.check()
                    folders.settle()
        finally:
            super()._unlock()

    @property
    def differing_replicas(self) -> frozenset[KeyPath]:
        return self._coordinator.differing_replicas

    @property
    def dropped(self) -> bool:
        """Whether the latest snapshot is known to have failed the proof of its overlapped copy."""
        return self._saves.dropped

    def last_finite(self) -> str | None:
        """The newest snapshot of the history whose state is finite. Any one rank may ask."""
        entry = history.last_finite(self._directory.lineage(self._head))
        return None if entry is None else str(self._directory.location(entry.name))

    def has_just_left_a_failure(self) -> bool:
        """Whether the newest snapshot goes back over some that are not finite."""
        entries = self._directory.entries()
        after = entries[-1].after if entries else None
        return after is not None and any(e.sequence > after and not e.is_finite for e in entries)

    def wait(self) -> None:
        """Wait for the snapshot in flight, and raise its error. One on standby is given up."""
        self.release_standby()
        self.wait_for_copy()
        super().wait()

    def flush(self) -> None:
        """Wait until the snapshots and the kept weights are on disk."""
        self.wait()
        if self._kept is not None:
            self._kept.saves.wait()

    def close(self) -> None:
        self.release_standby()
        kept = self._kept
        try:
            self.checks.wait()
            self.wait_for_copy()
        finally:
            self._saves.close(
                self._unlock if kept is None else partial(kept.saves.close, self._unlock)
            )

    # Writing

    def begin_folder(self, location: str, stock_names: str) -> FolderSave | None:
        """Get a folder ready for a trainer's own save. Only the leader gets what commits it."""
        self._require_writer()
        self.wait()
        begun: list[FolderSave] = []
        self._overwrites = True

        def begin() -> None:
            assert self.folders is not None
            self._directory.check()
            self._before_writing()
            begun.append(self.folders.begin(location, stock_names))

        self._coordinator.begin("a trainer's save")
        self._coordinator.lead(begin)
        return next(iter(begun), None)

    def snapshot(
        self,
        step: int,
        tree: Any,
        *,
        background: bool,
        best_steps: Iterable[int],
        is_best: bool,
        not_finite: NotFinite,
        metadata: Mapping[str, str] | None,
        overlap: Iterable[Any] = (),
        standby: Callable[[], int] | None = None,
        folder: FolderSave | None = None,
    ) -> bool:
        """Save, and give whether the write goes on in the background.

        Args:
            best_steps: Retention keeps the snapshots that were saved as best at these steps.
            not_finite: It is called before the write, and what it finds decides the tag.
            standby: Only copy, if there is room. The copy is written if this gives any rank a
                number other than 0 before `release_standby`.
            folder: On the leader, a save of the trainer's own files that this one commits.
        """
        plan = self._plan("a snapshot", step, None, _State(tree), metadata)
        self._overwrites = False
        folder = folder if folder and folder.path.is_dir() else None  # A callback may move it.
        retention = replace(self._retention_now(), pinned=frozenset(best_steps))
        whole: Any = plan if folder is None else _WithTensors(plan, folder.tensors)
        addresses = list(map(staging.address_of, (*whole.sources, *plan.replicas.values())))

        def write(sources: Sources, replicas: Mapping[int, Source]) -> None:
            if waiting is not None and not waiting.wait(self._coordinator):
                return
            stored = zip(addresses, (*sources, *map(replicas.get, plan.replicas)), strict=True)
            copies = {
                at: staging.as_tensor(one)
                for at, one in stored
                if at and one is not None and one.nbytes
            }
            tag = self._tag(step, is_best, lambda: not_finite(copies))
            own, of_folder = sources[: len(plan.sources)], sources[len(plan.sources) :]

            def before_commit() -> Folder | None:
                if self._kept is not None:
                    self._kept.require_up_to(step)
                self._directory.check()
                return folder.seal(list(map(staging.as_tensor, of_folder))) if folder else None

            self._write(plan, step, tag, retention, own, replicas, before_commit)
            if self.folders is not None:
                self.folders.after_commit(folder)

        waiting = self._standby = None if standby is None else Standby(standby)
        if waiting is None:
            return self._saves.save(whole, write, background=background, overlap=overlap)
        if not (has_room := self._saves.start(plan, write)):
            self._standby = None
        return has_room

    def stand_by_last(self, is_wanted: Callable[[], int]) -> None:
        """Let the snapshot that was taken last serve as the one on standby."""
        waiting = self._standby = Standby(is_wanted)

        def watch(committed: bool) -> None:
            if committed:
                waiting.wait(self._coordinator)

        self._saves.afterwards(watch)

    def unlock_behind(self) -> None:
        """Free the directory once the snapshot in flight is written. `wait` raises its error."""
        self._saves.afterwards(lambda committed: self._unlock())

    def join(self) -> None:
        """Wait for the snapshot in flight, and leave its error for `wait`. Anyone may call it."""
        self._saves.join()

    def release_standby(self) -> None:
        if (standby := self._standby) is not None:
            standby.release()
            self._standby = None

    def standby_outcome(self) -> int:
        """The number for which the snapshot on standby has been written, or else 0.

        It waits only if that is wanted, and any one rank may ask.
        """
        if (standby := self._standby) is None or not standby.wake_if_wanted():
            return 0
        self.wait_for_copy()
        self._saves.wait()
        return standby.reason

    def take_memory_of(self, earlier: "RunDirectory") -> None:
        """Copy snapshots to where an earlier directory did, which spares the page faults."""
        earlier.wait()
        self._saves.take_buffer_of(earlier._saves)

    def keep_weights(self, step: int, tree: Any, metadata: Mapping[str, str] | None) -> None:
        """Store the leader's tree, with sharded tensors whole. No other rank waits for that."""
        self._require_writer()
        whole: dict[int, Any] = {}

        def gathered(value: Any) -> Any:
            if frameworks.is_dtensor(value) and id(value) not in whole:
                tensor = frameworks.whole_of(value)
                whole[id(value)] = None if self._kept is None else tensor.cpu()
            return whole.get(id(value), value)

        tree = tree if self._coordinator.rank is None else map_leaves(tree, gathered)
        if self._kept is not None:
            weights = Weights(step, SingleProcess().plan(step, None, _State(tree), metadata))
            self._before_writing(weights)
            self._kept.save(weights, self._background)

    def _tag(self, step: int, is_best: bool, not_finite: Callable[[], list[str]]) -> str | None:
        def note(found: list[list[str]]) -> None:
            names = list(dict.fromkeys(name for own in found for name in own))
            self.not_finite = (step, names) if names else None

        self._coordinator.gather(not_finite, note)
        return "_".join(["best"] * is_best + [NOT_FINITE] * bool(self.not_finite)) or None

    def _retention_now(self) -> Retention:
        spared = self.folders.spared() if self.folders else frozenset()
        return replace(self._retention, spared=spared)

    def _head_for(self, step: int) -> int | None:
        if not self._overwrites:
            return super()._head_for(step)
        # A trainer's own save replaces what its folder has, at whatever step.
        if step >= max(self.steps(), default=0):
            return self._head
        line = self._directory.lineage(self._head)
        return max((one.sequence for one in line if one.step <= step), default=0)

    def _before_writing(self, weights: Weights | None = None) -> None:
        with self._preparing:  # Weights may be kept while a snapshot's worker is here.
            if self._restored is not None:
                self._make_room(self._retention_now())
            self._align_weights(weights)

    def _align_weights(self, weights: Weights | None = None) -> None:
        if self._kept is not None and not self._weights_follow:
            self._kept.go_on_from(self._head, weights)
            self._weights_follow = True

    # Restoring, and going back

    def rewind(self, to: int | Location) -> None:
        super().rewind(to)
        self._weights_follow = False

    def restore_snapshot(
        self, load: Callable[[File], Result], at: int | Location | None = None
    ) -> Result | None:
        """Call `load` on the newest intact snapshot, or go back to the one `at` a step or a path.

        Going back abandons all that is later, both snapshots and kept weights.
        """
        self.flush()
        self._weights_follow = False
        if at is not None:
            self.rewind(at)
        if (found := self._read_newest(partial(self._with_origins, load), is_whole=True)) is None:
            return None
        if at is not None:
            self.abandon_after(found[0].step)
        return found[1]

    def abandon_after(self, step: int) -> None:
        """The run will not repeat the steps after this one, so their kept weights are not its."""
        if self._kept is not None and self._owns:
            self._align_weights()
            self._kept.cut(step)

    def signs_of_an_earlier_run(self) -> list[str]:
        """What a directory without snapshots holds that some run has written. Any rank may ask."""
        return signs_of_a_run(self._directory)

    def rewind_for_good(self, step: int) -> list[int]:
        """Commit a copy of a step's snapshot as the newest. Gives the steps left behind."""
        directory, before = self._directory, steps_with_weights(self._directory)
        entry = checkpoint_of(directory, step, None)
        self._read_file(lambda file: refuse_if_pruned(file.lazy(), file.path), entry.name)
        self._read_file(File.verify, entry.name)
        self.rewind(entry.name)
        self.abandon_after(step)
        if directory.lineage()[-1:] != [entry]:
            tag = None if entry.is_finite else NOT_FINITE
            directory.copy(entry, directory.next_entry(step, tag, entry.sequence))
        self._head = None
        return sorted(set(before) - set(steps_with_weights(directory)))

    def has_started_from(self, start: Location) -> bool:
        """Whether the run has applied this `start_from`, whatever has become of that since."""
        lead = self._coordinator.lead
        return bool(self.read(lambda file: lead(partial(has_applied, start, file))))

    def holds(self, start: Location) -> bool:
        """Whether a path or `RUN@STEP` stands for one of this run's snapshots. Any rank may ask."""
        with suppress(OSError, Error):
            found = file_at(start)
            return self._directory.entry_at(str(found.store.public(found.path))) is not None
        return False

    def add_origin(self, start: Location, step: int) -> None:
        """The run begins from, or goes back to, a checkpoint that the host loads."""
        fields = self._coordinator.lead(lambda: list(astuple(origin_at(start, step))))
        self.origins = (*self.origins, Origin(*fields))

    def start_from(self, start: Location, load: Callable[[File], Result]) -> Result:
        """Call `load` on a snapshot of this run or of another, and record it as an origin."""

        def look(found: Resolved) -> list[Any]:
            origin = origin_of_snapshot(start, found)
            is_own = self._directory.entry_at(str(found.store.public(origin.path))) is not None
            if not is_own and self.steps():
                raise FileExistsError(
                    f"{self.name} holds a run that did not start from {origin.given}. Give the "
                    "branch a directory of its own, or leave start_from out to go on with that run."
                )
            return [is_own, *astuple(origin)]

        # A parent that is running may save again while the ranks look.
        is_own, *fields = self._coordinator.lead(lambda: resolve(start, look))
        origin, store = Origin(*fields), storage.locate(start)[0]
        result = self._read_at(partial(self._with_origins, load), store, origin.path)
        self.origins = (*self.origins, origin)
        if is_own:
            self.rewind(os.path.basename(origin.path))
            self.abandon_after(origin.step)
        else:
            self._coordinator.lead(partial(self._number_after, origin.path))
        return result

    def _number_after(self, snapshot: str) -> None:
        """Number our files above those beside another run's snapshot. They may be synced there."""
        if self._kept is not None and history.parse(os.path.basename(snapshot)):
            with suppress(OSError):  # One may be allowed to read a file, and not to list it.
                other = Directory(os.path.dirname(snapshot) or ".")
                self._directory.number_above(other.listing().last)
                kept = list_kept(other.store, other.root)
                self._kept.number_above(kept[-1].sequence if kept else 0)

    def _with_origins(self, load: Callable[[File], Result], file: File) -> Result:
        result = load(file)
        # A recovery may go back before the snapshot that first recorded them.
        self.origins = self.origins or read_origins(file.lazy(), file.path)
        return result

    # `loops` reaches these through this class.
    changed_files = staticmethod(snapshot_files.changed_files)
    folder_of = staticmethod(snapshot_files.folder_of)
    is_finite = staticmethod(snapshot_files.is_finite)
    is_overwritten = staticmethod(snapshot_files.is_overwritten)
    is_saving = staticmethod(is_saving)
    restoring_to = staticmethod(restoring_to)
    rows_for = staticmethod(rows_for)
