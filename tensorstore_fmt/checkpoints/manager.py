"""A directory of checkpoints: saving to it, and finding the one to read."""

import errno
import operator
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

from .. import storage
from ..errors import CorruptFile, Error, Locked, Mismatch, warn
from ..file import File, open_file
from ..format.descriptors import Compress, checked_compress
from ..format.loop_record import Stage, read_loop
from ..format.tensors import Source
from ..restore.matching import PARTLY_FILLED
from ..storage import Location, Store
from . import history
from .coordinator import Coordinator, SavePlan, SingleProcess, Sources
from .directory import Directory
from .following import Follower
from .history import Entry, Retention
from .incremental import DataFiles
from .kept import KeptWeights, by_step, list_kept
from .saves import Saves

Result = TypeVar("Result")


class Checkpoints:
    """A directory of checkpoints by step, with one writer and any number of readers.

    Close it, or use it in a `with` block.

    Args:
        directory: A path or an fsspec URL. It is made if it does not exist.
        keep_last: Retention: how many of the newest checkpoints to keep. 0 keeps all.
        keep_every_hours: Also keep the first checkpoint after each such period, for good.
        compress: As for `save`.
        incremental: Write a tensor's content once, and refer to it for as long as it is unchanged.
        readonly: Take no lock and change nothing, so that a live run can be looked at.

    Raises:
        Locked: If another writer holds the directory.
        FileNotFoundError: If it is read-only and does not exist.
    """

    def __init__(
        self,
        directory: Location,
        keep_last: int = 5,
        keep_every_hours: float | None = None,
        compress: Compress = False,
        incremental: bool = False,
        readonly: bool = False,
    ) -> None:
        retention = Retention(keep_last, keep_every_hours)
        self._open(directory, retention, compress, incremental, readonly, SingleProcess())

    def _open(
        self,
        directory: Location,
        retention: Retention,
        compress: Compress,
        incremental: bool,
        readonly: bool,
        coordinator: Coordinator,
    ) -> None:
        self._retention = retention
        self._compress = checked_compress(compress)
        self._incremental = incremental
        self._data_files: DataFiles | None = None
        self._head: int | None = None
        """The sequence that `rewind` went back to."""
        self._last_step: int | None = None
        """The step that the next save follows: -1 for none, and None until that is looked up."""
        self._kept: KeptWeights | None = None
        self._release: Callable[[], object] | None = None
        self._readonly = readonly
        self._closed = False
        self._coordinator = coordinator
        self._saves = Saves(self._coordinator)
        try:
            self._coordinator.begin("opening the directory")
            self._directory = self._coordinator.each(lambda: Directory(directory))
            self._coordinator.lead(self._take_directory)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._close(after_error=kind is not None)

    def close(self) -> None:
        """Wait for a background save, raise its error if it failed, and free the directory."""
        self._close(after_error=sys.exception() is not None)

    def save(
        self,
        step: int,
        tree: Any,
        background: bool = False,
        *,
        metadata: Mapping[Any, Any] | None = None,
        tag: str | None = None,
        overlap: Iterable[Any] = (),
    ) -> None:
        """Commit a checkpoint, and then prune. On return the caller may change the tree.

        Args:
            step: A whole number from 0 up.
            tree, metadata: As for `tsf.save`.
            background: Save asynchronously: only copy the tree now, and write it on other threads.
            tag: A word such as "best". The newest checkpoint of each tag outlives retention.
            overlap: Tensors whose copy, too, goes on after the return. Leave them unchanged until
                `wait_for_copy`.

        Raises:
            UnsupportedValue: If a value cannot be stored.
            OSError: If this save fails, or the background save before it has failed.
        """
        if self._readonly or self._closed:
            state = "was opened with readonly=True" if self._readonly else "has been closed"
            raise Error(f"Cannot save: {self._directory.root} {state}.")
        self.wait()
        self._coordinator.begin(f"save(background={bool(background)})")
        plan = self._coordinator.plan(step, tag, tree, metadata)
        step = history.checked_step(step, tag)
        if self._last_step is None:
            self._last_step = self._coordinator.lead(lambda: max(self.steps(), default=-1))
        if self._head is None and step < self._last_step:
            warn(
                f"Step {step} is saved after step {self._last_step} in {self._directory.root}, so "
                "the next restore takes the lower step. Tagged and hourly checkpoints are kept. "
                "Restore before you save, or call rewind() to go back on purpose."
            )
        write = partial(self._write, plan, step, tag, self._retention)
        if background:
            self._saves.in_background(plan, overlap, write)
        else:
            self._saves.in_foreground(plan, write)

    def wait_for_copy(self) -> bool:
        """Wait until the `overlap` tensors of the latest save may change.

        Returns:
            False if one of them has changed already, so that the save was dropped.
        """
        return self._saves.wait_for_copy()

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it failed."""
        self._saves.wait()

    def steps(self) -> list[int]:
        """List the checkpoints.

        Returns:
            The committed steps in rising order, without those of abandoned attempts.
        """
        return list(dict.fromkeys(entry.step for entry in self._lineage()))

    def path(self, step: int | None = None) -> Any:
        """Find a checkpoint's file.

        Args:
            step: Its step. The default is the newest.

        Returns:
            A `pathlib.Path`, or a URL as a string.

        Raises:
            FileNotFoundError: If there is no such checkpoint.
        """
        return self._directory.location(self._file_of(step))

    def load(
        self, step: int | None = None, *, device: Any = None, framework: str | None = None
    ) -> Any:
        """Read a checkpoint into new tensors.

        Args:
            step: Its step. The default is the newest intact checkpoint.
            device, framework: As for `tsf.load`.

        Returns:
            The tree that was saved.

        Raises:
            FileNotFoundError: If there is no such checkpoint.
            CorruptFile: If that step is damaged, or without a step, if all are.
        """

        def load(file: File) -> list[Any]:
            return [file.load(device=device, framework=framework)]

        self.wait()
        if step is None:
            found = self.read(load)
        else:
            self._coordinator.begin("load(step)")
            found = self._read_file(load, self._coordinator.lead(lambda: self._file_of(step)))
        if found is None:
            raise FileNotFoundError(f"There is no checkpoint in {self._directory.root}.")
        return found[0]

    def restore(self, target: Any, *, strict: bool = True) -> int | None:
        """Restore the newest intact checkpoint into live objects.

        Args:
            target, strict: As for `tsf.load_into`.

        Returns:
            The checkpoint's step, or None if the directory has none.

        Raises:
            Mismatch: If the checkpoint does not fit the target.
            CorruptFile: If every checkpoint is damaged.
        """
        found = self._newest(
            partial(self._read, lambda file: file.load_into(target, strict=strict))
        )
        return None if found is None else found[0].step

    def read(self, function: Callable[[File], Result]) -> Result | None:
        """Call a function on the newest checkpoint, and on older ones while it meets damage.

        Args:
            function: Takes an open `File`.

        Returns:
            The function's result, or None if the directory has no checkpoint.

        Raises:
            CorruptFile: If every checkpoint is damaged.
        """
        found = self._newest(partial(self._read, function))
        return None if found is None else found[1]

    def rewind(self, to: int | Location) -> None:
        """Go back to an earlier checkpoint. The next save marks the later ones as abandoned.

        Args:
            to: A step, or the path of one of this directory's checkpoints.

        Raises:
            FileNotFoundError: If there is no such step.
            Mismatch: If the path is another directory's, or the step has only kept weights.
        """
        self.wait()

        def find() -> Entry:
            if isinstance(to, str | os.PathLike):
                return self._entry_at(file_of_step(to) or to)
            if not hasattr(to, "__index__"):
                raise TypeError(f"Rewind to a step or to a path, not to a {type(to).__name__}.")
            return self._find(operator.index(to))

        self._coordinator.begin("rewind")
        self._head = self._entry_from_leader(find).sequence

    def follow(
        self,
        target: Any,
        *keys: Any,
        strict: bool = True,
        every_seconds: float = 1.0,
        timeout: float | None = None,
    ) -> Iterator[int]:
        """Fill the target with the newest step, and then with each new one as it is committed.

        It ends when a run of `loops` has finished. A step that is pruned first is passed over.

        Args:
            target, strict: As for `tsf.load_into`.
            *keys: The path to a subtree. For "model", a run's kept weights count too.
            every_seconds: How long to wait between looks at the directory.
            timeout: End once nothing new has come for so many seconds.

        Yields:
            The step that the target now holds.
        """
        follower, last = Follower(self._directory, keys[:1] == ("model",)), time.monotonic()

        def look() -> Any:
            new = follower.look()
            is_over = timeout is not None and time.monotonic() - last >= timeout
            return None if is_over and not new else new

        def take(is_new: bool, file: File) -> bool:
            if is_new:
                file.load_into(target, *keys, strict=strict)
            record = read_loop(file.lazy(), file.path)
            return record is not None and record.progress.stage is Stage.FINISHED

        self._coordinator.begin("follow")
        while (new := self._coordinator.lead(look)) is not None:
            finished = False
            for step, name in new:
                is_new = self._coordinator.lead(partial(follower.is_new, step))
                try:
                    finished = self._read_file(partial(take, is_new), name)
                except (CorruptFile, FileNotFoundError) as error:
                    if self._coordinator.lead(partial(self._directory.has, name)):
                        warn(f"Step {step} is passed over. {error}")
                    continue
                if is_new:
                    follower.loaded.add(step)
                    yield step
                    self._coordinator.begin("follow")
                last = time.monotonic()
            if finished:
                return
            time.sleep(0 if new else every_seconds)

    def _take_directory(self) -> None:
        store, root = self._directory.store, self._directory.root
        if self._readonly:
            if not store.is_directory(root):
                raise FileNotFoundError(f"There is no directory of checkpoints at {root}.")
            return
        store.make_directory(root)
        release = weakref.finalize(self, store.lock(root))
        release.atexit = False  # A background save may still be writing then.
        self._release = release
        self._directory.clean()
        self._kept = KeptWeights(store, root)

    def _close(self, after_error: bool) -> None:
        def release() -> None:
            if self._kept is None:
                unlock()
            else:
                self._kept.saves.close(after_error, unlock)

        def unlock() -> None:
            self._closed = True
            free, self._release = self._release, None
            if free is not None:
                free()
            self._coordinator.close()

        self._saves.close(after_error, release)

    def _entry_at(self, location: Location) -> Entry:
        path = storage.locate(location)[1]
        entry = history.parse(os.path.basename(path))
        if entry is None or entry.damaged or not self._directory.holds(location, entry):
            raise Mismatch(f"{path} is not one of the checkpoints in {self._directory.root}.")
        return entry

    def _lineage(self) -> list[Entry]:
        return history.lineage(self._directory.entries(), self._head)

    def _find(self, step: int | None) -> Entry:
        line = self._lineage()
        abandoned = [] if step is None else self._directory.entries()
        for entry in reversed(abandoned + line):
            if step in (None, entry.step) and not entry.damaged:
                return entry
        kept = by_step(list_kept(self._directory.store, self._directory.root), abandoned=True)
        steps = f" Its last snapshots are of the steps {self.steps()[-10:]}." if line else ""
        if step in kept:
            raise Mismatch(
                f"{self._directory.root} has only the weights of step {step}, and a run cannot go "
                f"on from those.{steps}"
            )
        steps = f" Its last steps are {steps_with_weights(self)[-10:]}." if line or kept else ""
        wanted = "checkpoint" if step is None else f"step {step}"
        raise FileNotFoundError(f"There is no {wanted} in {self._directory.root}.{steps}")

    def _file_of(self, step: int | None) -> str:
        """The history comes before what was abandoned, and a snapshot before kept weights."""
        if step is None or step in self.steps():
            return self._find(step).name
        files = list_kept(self._directory.store, self._directory.root)
        is_abandoned_snapshot = any(entry.step == step for entry in self._directory.entries())
        found = by_step(files, abandoned=not is_abandoned_snapshot).get(step)
        return found.location if found else self._find(step).name

    def _read(self, function: Callable[[File], Result], entry: Entry) -> Result:
        return self._read_file(function, entry.name)

    def _read_file(self, function: Callable[[File], Result], name: str) -> Result:
        return read_on_all(self, function, self._directory.store, self._directory.path(name))

    def _newest(self, attempt: Callable[[Entry], Result]) -> tuple[Entry, Result] | None:
        """Try the newest checkpoint, and older ones while the attempt meets damage."""
        self.wait()
        self._coordinator.begin("restore, load or read")
        damaged: dict[Entry, CorruptFile] = {}

        def untried() -> list[str]:
            return [entry.name for entry in self._lineage() if entry not in damaged][-1:]

        def present() -> list[str]:
            return [entry.name for entry in self._directory.entries()]

        while names := self._coordinator.lead(untried):
            entry = _named(names[0])
            try:
                result = attempt(entry)
            except (CorruptFile, FileNotFoundError) as error:
                if entry.name not in self._coordinator.lead(present):
                    continue  # The writer pruned it meanwhile, so there is a newer one.
                if not isinstance(error, CorruptFile):
                    raise
                damaged[entry] = error
                continue
            if damaged:
                self._coordinator.lead(partial(self._fall_back, damaged, entry))
            self._last_step = entry.step
            return entry, result
        if not damaged and not self._coordinator.lead(present):
            self._last_step = -1
            return None
        listed = "".join(f"\n  {error}" for error in damaged.values())
        raise CorruptFile(
            f"No checkpoint in {self._directory.root} is intact. To start from the beginning, "
            f"move the directory away.{listed}"
        )

    def _fall_back(self, damaged: dict[Entry, CorruptFile], used: Entry) -> None:
        # Only now that one is intact: with none, the next start must fail in the same way.
        for entry, error in damaged.items():
            reason = str(error).removesuffix(f" {PARTLY_FILLED}")
            warn(f"{reason} Using step {used.step} ({used.name}) instead.")
            if self._release is not None:
                self._directory.set_aside(entry)

    def _write(
        self,
        plan: SavePlan,
        step: int,
        tag: str | None,
        retention: Retention,
        sources: Sources,
        replicas: Mapping[int, Source],
    ) -> None:
        """What follows planning and staging: write the data files, commit, and prune."""
        directory = self._directory
        entry = self._entry_from_leader(lambda: directory.next_entry(step, tag, self._head))
        may_commit = False

        def commit(reports: list[Any]) -> None:
            nonlocal may_commit
            # A resume from this checkpoint would not repeat the steps whose weights are under way.
            if self._kept is not None and (keeping := self._kept.saves.last_write) is not None:
                keeping.wait()
            clock = None if retention.keep_every_hours is None else directory.next_clock()
            encoded, may_commit = plan.assemble(reports), True
            directory.commit(encoded, entry.name, compress=self._compress, clock=clock)
            self._head = None
            directory.prune(retention)

        try:
            self._coordinator.gather(
                lambda: plan.write_data(sources, replicas, self._data(), entry), commit
            )
        except BaseException as error:
            self._data_files = None
            if self._release is not None and isinstance(error, Locked):
                directory.withdraw(entry)
            elif self._release is not None and (self._incremental or self._coordinator.rank):
                directory.discard(entry, may_commit)
            raise
        self._head, self._last_step = None, step

    def _entry_from_leader(self, find: Callable[[], Entry]) -> Entry:
        return _named(self._coordinator.lead(lambda: find().name))

    def _data(self) -> DataFiles:
        if self._data_files is None:
            data_files = DataFiles(self._directory, self._compress, self._incremental)
            own = None, self._coordinator.rank and self._coordinator.rank[0]
            if self._incremental:
                found = self._directory.reusable_data(self._head)
                data_files.learn(name for name in found if history.data_rank(name) in own)
            self._data_files = data_files
        return self._data_files


def steps_with_weights(checkpoints: Checkpoints) -> list[int]:
    """Those of the history that have a checkpoint or kept weights."""
    directory = checkpoints._directory
    return sorted({*checkpoints.steps(), *by_step(list_kept(directory.store, directory.root))})


def read_on_all(
    checkpoints: Checkpoints, function: Callable[[File], Result], store: Store, path: str
) -> Result:
    """Call `function` on any file, in every process that shares the directory."""
    coordinator = checkpoints._coordinator
    with ExitStack() as stack:
        opened = partial(open_file, store, path, rank=coordinator.rank)
        file = coordinator.each(lambda: stack.enter_context(opened()))
        return coordinator.each(lambda: function(file))


def file_of_step(location: Location) -> Location | None:
    """The file that `RUN@STEP` stands for. None if the location is not of that form."""
    run, at, step = os.fspath(location).rpartition("@")
    if not (run and at and step.isascii() and step.isdigit()):
        return None
    store, path = storage.locate(location)
    directory, name = os.path.split(store.absolute(path))
    if name in store.names(directory) or not store.is_directory(storage.locate(run)[1]):
        return None
    with Checkpoints(run, readonly=True) as checkpoints:
        return f"{run.rstrip('/')}/{checkpoints._file_of(int(step))}"


def resolve(
    location: Location, attempt: Callable[[Store, str], Result], main_files: Sequence[str] = ()
) -> Result:
    """Call `attempt(store, path)` on the file that a path, a URL or a directory stands for.

    A directory of checkpoints stands for its newest one, and for older ones while the attempt meets
    damage. Any other directory stands for its one file that matches the first of `main_files`.
    `RUN@STEP` stands for one step of a run, if no such path exists.
    """
    store, path = storage.locate(file_of_step(location) or location)
    if not store.is_directory(path):
        return attempt(store, path)
    if history.entries_in(names := store.names(path)):
        with Checkpoints(location, readonly=True) as checkpoints:
            found = checkpoints._newest(lambda entry: attempt(store, store.join(path, entry.name)))
        if found is not None:
            return found[1]
    for pattern in main_files:
        matches = sorted(name for name in names if re.fullmatch(pattern, name))
        if len(matches) == 1:
            return attempt(store, store.join(path, matches[0]))
        if matches:
            problem = f"Holds {len(matches)} files such as {matches[0]}. Name one of them"
            raise IsADirectoryError(errno.EISDIR, problem, str(store.public(path)))
    problem = (
        "Holds no checkpoint and no model" if main_files else "Holds no snapshot or checkpoint"
    )
    raise FileNotFoundError(errno.ENOENT, problem, str(store.public(path)))


def _named(name: str) -> Entry:
    entry = history.parse(name)
    assert entry is not None
    return entry
