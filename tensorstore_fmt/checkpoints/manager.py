"""A directory of checkpoints: saving to it, and finding the one to read."""

import errno
import operator
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from .. import storage
from ..errors import CorruptFile, Error, Locked, Mismatch, warn
from ..file import File, open_file
from ..format.descriptors import Compress, checked_compress
from ..format.tensors import Source
from ..restore.matching import PARTLY_FILLED
from ..storage import Location, Store
from . import history
from .coordinator import Coordinator, SavePlan, SingleProcess, Sources
from .directory import Directory
from .history import Entry, Retention
from .incremental import DataFiles
from .saves import Saves
from .staging import StagingBuffer

Result = TypeVar("Result")


class Checkpoints:
    """A directory of checkpoints by step, with one writer and any number of readers.

    keep_last: how many to keep; 0 keeps all.
    keep_every_hours: also keep the first one after each such period, for good.
    incremental: write a tensor's content once, and refer to it for as long as it is unchanged.
    readonly: take no lock and change nothing, so that a live run can be looked at.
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

        background: only copy the tree now, and write it on other threads.
        tag: a word such as "best". The newest checkpoint of each tag outlives retention.
        overlap: tensors whose copy, too, goes on after the return. Leave them unchanged until
            `wait_for_copy`.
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
        write = partial(self._write, plan, step, tag)
        if background:
            self._saves.in_background(plan, overlap, write)
        else:
            self._saves.in_foreground(plan, write)

    def wait_for_copy(self) -> bool:
        """Wait until the `overlap` tensors may change. False: one did, and was not saved."""
        return self._saves.wait_for_copy()

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it failed."""
        self._saves.wait()

    def steps(self) -> list[int]:
        """The committed steps in rising order, without those of abandoned attempts."""
        return list(dict.fromkeys(entry.step for entry in self._lineage()))

    def path(self, step: int | None = None) -> Any:
        """The newest file of a step, or of all: a `pathlib.Path`, or a URL as a string."""
        return self._directory.location(self._find(step).name)

    def load(
        self, step: int | None = None, *, device: Any = None, framework: str | None = None
    ) -> Any:
        """The tree of a step; by default that of the newest intact checkpoint."""

        def load(file: File) -> list[Any]:
            return [file.load(device=device, framework=framework)]

        self.wait()
        if step is None:
            found = self.read(load)
        else:
            self._coordinator.begin("load(step)")
            found = self._read(load, self._entry_from_leader(lambda: self._find(step)))
        if found is None:
            raise FileNotFoundError(f"There is no checkpoint in {self._directory.root}.")
        return found[0]

    def restore(self, target: Any, *, strict: bool = True) -> int | None:
        """Fill the target from the newest intact checkpoint. Its step, or None if there is none."""
        found = self._newest(
            partial(self._read, lambda file: file.load_into(target, strict=strict))
        )
        return None if found is None else found[0].step

    def read(self, function: Callable[[File], Result]) -> Result | None:
        """Call `function` on the newest checkpoint, and on older ones while it meets damage.

        None if the directory has no checkpoint.
        """
        found = self._newest(partial(self._read, function))
        return None if found is None else found[1]

    def rewind(self, to: int | Location) -> None:
        """Go back to a step or to a file. The next save marks the later ones as abandoned."""
        self.wait()

        def find() -> Entry:
            if isinstance(to, str | os.PathLike):
                return self._entry_at(to)
            if not hasattr(to, "__index__"):
                raise TypeError(f"Rewind to a step or to a path, not to a {type(to).__name__}.")
            return self._find(operator.index(to))

        self._coordinator.begin("rewind")
        self._head = self._entry_from_leader(find).sequence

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

    def _close(self, after_error: bool) -> None:
        def release() -> None:
            self._closed = True
            unlock, self._release = self._release, None
            if unlock is not None:
                unlock()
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
        wanted = "checkpoint" if step is None else f"step {step}"
        steps = f" Its last steps are {self.steps()[-10:]}." if line else ""
        raise FileNotFoundError(f"There is no {wanted} in {self._directory.root}.{steps}")

    def _read(self, function: Callable[[File], Result], entry: Entry) -> Result:
        store, path = self._directory.store, self._directory.path(entry.name)
        with ExitStack() as stack:
            opened = partial(open_file, store, path, rank=self._coordinator.rank)
            file = self._coordinator.each(lambda: stack.enter_context(opened()))
            return self._coordinator.each(lambda: function(file))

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
        sources: Sources,
        replicas: Mapping[int, Source],
    ) -> None:
        """What follows planning and staging: write the data files, commit, and prune."""
        directory = self._directory
        entry = self._entry_from_leader(lambda: directory.next_entry(step, tag, self._head))
        may_commit = False

        def commit(reports: list[Any]) -> None:
            nonlocal may_commit
            clock = None if self._retention.keep_every_hours is None else directory.next_clock()
            encoded, may_commit = plan.assemble(reports), True
            directory.commit(encoded, entry.name, compress=self._compress, clock=clock)
            self._head = None
            directory.prune(self._retention)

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


def count_tagged(checkpoints: Checkpoints) -> None:
    """Make `keep_last` include the tagged checkpoints, as far as the newest still stays."""
    checkpoints._retention = replace(checkpoints._retention, counts_tagged=True)


def stage_in(checkpoints: Checkpoints, buffer: StagingBuffer) -> None:
    """Copy background saves to this buffer, which no other save may be using meanwhile."""
    checkpoints._saves.buffer = buffer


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
        return f"{run.rstrip('/')}/{checkpoints._find(int(step)).name}"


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
