"""A run's directory: its snapshots, kept weights, self-check records and origins."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .. import frameworks, storage
from ..errors import Error, Locked, Mismatch
from ..file import File, folder_files, restoring_to
from ..format.descriptors import Compress
from ..format.folders import Folder
from ..format.loop_record import (
    Origin,
    has_only_weights,
    read_origins,
    refuse_if_pruned,
    require_loop,
)
from ..format.tensors import Contiguous, Source
from ..format.tree import KeyPath, map_leaves
from ..runtime.threads import shielded
from ..storage import Location
from ..storage.local import LocalStore
from . import history
from .checks import CHECKS, START_FILE, CheckFiles
from .coordinator import Coordinator, SavePlan, SingleProcess, Sources
from .directory import Directory
from .folders import WRITING, Folders, FolderSave
from .history import NOT_FINITE
from .kept import KeptWeights, Weights, list_kept
from .manager import Checkpoints
from .origins import content_of, last_name, origin_at
from .resolve import STOCK_FOLDER, Resolved, checkpoint_of, file_at, resolve, steps_with_weights
from .retention import Retention
from .runs import Runs
from .start_log import StartLog
from .status import statuses

Result = TypeVar("Result")
NotFinite = Callable[[Mapping[int, Any]], list[str]]
"""Takes torch's tensors as they will be stored, by the live ones' addresses, and names any bad."""

_STANDBY_POLL_SECONDS = 0.2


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


@dataclass
class _Standby:
    """A snapshot that has been copied, and is written only if it is asked for."""

    is_wanted: Callable[[], int]
    reason: int = 0
    """What `is_wanted` gave on some rank, once that was not 0."""
    released: bool = False
    woken: threading.Event = field(default_factory=threading.Event)

    def wait(self, coordinator: Coordinator) -> bool:
        """Whether it is wanted. This runs beside the caller, who may be stuck in any work."""
        while not self.reason:
            self.woken.wait(_STANDBY_POLL_SECONDS)
            self.woken.clear()
            self.reason = coordinator.max(self.is_wanted)
            if not self.reason and coordinator.max(lambda: self.released):
                return False
        return True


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
        self._standby: _Standby | None = None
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
        if self._release is not None:
            self._kept = KeptWeights(self._directory)

    def _clean(self) -> None:
        self.runs = Runs(self._directory)
        super()._clean()

    def _take_directory(self) -> None:
        super()._take_directory()
        if self._release is not None and isinstance(self._directory.store, LocalStore):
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
        found = [entry for entry in self._directory.lineage(self._head) if entry.is_finite]
        return str(self._directory.location(found[-1].name)) if found else None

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
        spared = self.folders.spared() if self.folders else frozenset()
        retention = replace(self._retention, pinned=frozenset(best_steps), spared=spared)
        whole: Any = plan if folder is None else _WithTensors(plan, folder.tensors)
        addresses = list(map(_address, (*whole.sources, *plan.replicas.values())))

        def write(sources: Sources, replicas: Mapping[int, Source]) -> None:
            if waiting is not None and not waiting.wait(self._coordinator):
                return
            copies = _as_tensors(addresses, (*sources, *map(replicas.get, plan.replicas)))
            tag = self._tag(step, is_best, lambda: not_finite(copies))
            own, of_folder = sources[: len(plan.sources)], sources[len(plan.sources) :]

            def before_commit() -> Folder | None:
                if self._kept is not None:
                    self._kept.require_up_to(step)
                self._directory.check()
                return folder.seal(list(map(_as_tensor, of_folder))) if folder else None

            self._write(plan, step, tag, retention, own, replicas, before_commit)
            if self.folders is not None:
                self.folders.after_commit(folder)

        waiting = self._standby = None if standby is None else _Standby(standby)
        if waiting is None:
            return self._saves.save(whole, write, background=background, overlap=overlap)
        if not (has_room := self._saves.start(plan, write)):
            self._standby = None
        return has_room

    def stand_by_last(self, is_wanted: Callable[[], int]) -> None:
        """Let the snapshot that was taken last serve as the one on standby."""
        waiting = self._standby = _Standby(is_wanted)

        def watch(committed: bool) -> None:
            if committed:
                waiting.wait(self._coordinator)

        self._saves.afterwards(watch)

    def unlock_behind(self) -> None:
        """Free the directory once the snapshot in flight is written. `wait` raises its error."""
        self._saves.afterwards(lambda committed: self._unlock())

    def join(self) -> None:
        """Wait for the snapshot in flight, and leave its error for `wait`. Anyone may call it."""
        if (writing := self._saves.last_write) is not None:
            writing.wait()

    def release_standby(self) -> None:
        if (standby := self._standby) is not None:
            # A signal that comes later gets a snapshot of its own.
            wanted = standby.is_wanted()
            self._standby, standby.is_wanted, standby.released = None, lambda: wanted, True
            shielded(standby.woken.set)

    def standby_outcome(self) -> int:
        """The number for which the snapshot on standby has been written, or else 0.

        It waits only if that is wanted, and any one rank may ask.
        """
        if (standby := self._standby) is None or not (standby.reason or standby.is_wanted()):
            return 0
        shielded(standby.woken.set)
        self.wait_for_copy()
        self._saves.wait()
        return standby.reason

    def take_memory_of(self, earlier: "RunDirectory") -> None:
        """Copy snapshots to where an earlier directory did, which spares the page faults."""
        earlier.wait()
        self._saves.buffer, earlier._saves.buffer = earlier._saves.buffer, self._saves.buffer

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
                spared = self.folders.spared() if self.folders else frozenset()
                self._make_room(replace(self._retention, spared=spared))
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
        store, root = self._directory.store, self._directory.root
        found = [f"{history.DATA}/"] * bool(self._directory.listing().data)
        with suppress(NotADirectoryError):
            checks = store.names(store.join(root, CHECKS))
            found += [f"{CHECKS}/"] * any(not START_FILE.search(name) for name in checks)
        suffixes = (".ckpt", ".pt", ".pth", ".safetensors", ".tsf", history.DAMAGED)
        others = (n for n in store.names(root) if n.endswith(suffixes) or STOCK_FOLDER.fullmatch(n))
        return found + sorted(others)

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
        recorded = self.read(
            lambda file: [self._coordinator.lead(partial(Runs.has_applied, start, file))]
        )
        return recorded == [True]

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
        given = last_name(start)

        def describe(found: Resolved) -> list[Any]:
            with found.open() as file:
                step, keys = require_loop(file.lazy(), file.path).progress.step, file.keys()
            found.refuse_if_only_a_copy()
            if has_only_weights(keys):
                raise Mismatch(
                    f"{storage.without_credentials(os.fspath(start))} has only weights, and a run "
                    "cannot go on from those. Give the step of a snapshot, which `tsf inspect` "
                    "lists, or load the weights in init=."
                )
            folder, name = os.path.split(path := found.store.absolute(found.path))
            is_own = self._directory.entry_at(str(found.store.public(path))) is not None
            if not is_own and self.steps():
                raise FileExistsError(
                    f"{self.name} holds a run that did not start from {given}. Give the branch a "
                    "directory of its own, or leave start_from out to go on with that run."
                )
            run = os.path.basename(folder) if history.parse(name) else name
            return [run, step, path, is_own, content_of(start)]

        # A parent that is running may save again while the ranks look.
        run, step, path, is_own, content = self._coordinator.lead(lambda: resolve(start, describe))
        result = self._read_at(partial(self._with_origins, load), storage.locate(start)[0], path)
        self.origins = (*self.origins, Origin(run, step, given, path, content))
        if is_own:
            self.rewind(os.path.basename(path))
            self.abandon_after(step)
        else:
            self.number_after(path)
        return result

    def number_after(self, snapshot: str) -> None:
        """Number our files above those beside another run's snapshot. They may be synced there."""

        def look() -> None:
            if self._kept is not None and history.parse(os.path.basename(snapshot)):
                with suppress(OSError):  # One may be allowed to read a file, and not to list it.
                    other = Directory(os.path.dirname(snapshot) or ".")
                    self._directory.number_above(other.listing().last)
                    kept = list_kept(other.store, other.root)
                    self._kept.number_above(kept[-1].sequence if kept else 0)

        self._coordinator.lead(look)

    def _with_origins(self, load: Callable[[File], Result], file: File) -> Result:
        result = load(file)
        # A recovery may go back before the snapshot that first recorded them.
        self.origins = self.origins or read_origins(file.lazy(), file.path)
        return result

    @staticmethod
    def rows_for(*locations: Location) -> list[dict[str, Any]]:
        """The status of each run in these places, as plain values."""
        return [asdict(one) for one in statuses(locations)]

    @staticmethod
    def folder_of(file: File) -> str | None:
        """Where the trainer's own files of a snapshot are, once they have been checked."""
        if (files := folder_files(file)) is None:
            return None
        files.verify()
        root = Path(file.path).parent
        aside = root / files.record.aside
        return str(aside if aside.exists() else root / files.record.location)

    @staticmethod
    def changed_files(file: File) -> list[str]:
        """Those of a snapshot's folder that it does not need. Any other is an error."""
        if (files := folder_files(file)) is None:
            return []
        problems, linked = files.problems(), {link.file for link in files.record.links}
        for name, error in problems.items():
            if name in linked or name.endswith(".distcp"):
                raise error
        return [os.path.join(files.record.location, name) for name in problems]

    @staticmethod
    def is_saving(path: Path) -> bool:
        """Whether a trainer's save in this directory is under way, or was killed."""
        return (path / WRITING).exists()

    @staticmethod
    def is_overwritten(file: File) -> bool:
        """Whether the trainer has since saved to a snapshot's folder without us.

        That writes all of its tensors' files anew, whereas damage is in one and changes no time.
        """
        if (files := folder_files(file)) is None:
            return False
        path, taken = Path(file.path).parent / files.record.location, os.stat(file.path).st_mtime_ns
        linked = [path / name for name in {link.file for link in files.record.links}]
        are_later = all(one.exists() and one.stat().st_mtime_ns > taken for one in linked)
        return are_later and len(files.problems()) > 1

    restoring_to = staticmethod(restoring_to)

    @staticmethod
    def is_finite(file: File) -> bool:
        """Whether a snapshot's state was found to be finite when it was saved."""
        entry = history.parse(os.path.basename(file.path))
        return entry is None or entry.is_finite


def _address(source: Any) -> int:
    address = getattr(getattr(source, "owner", None), "data_ptr", None)
    return 0 if address is None else int(address())


def _as_tensors(addresses: list[int], sources: Iterable[Any]) -> dict[int, Any]:
    pairs = zip(addresses, sources, strict=True)
    return {at: _as_tensor(one) for at, one in pairs if at and one is not None and one.nbytes}


def _as_tensor(source: Any) -> Any:
    from ..frameworks.torch import as_flat

    return as_flat(source.memory, source.data_type) if type(source) is Contiguous else source.owner
