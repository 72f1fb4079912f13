"""A directory of checkpoints: saving to it, restoring from it, and going back."""

import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from ..errors import Error, Locked
from ..file import File, load_into_if_intact, open_file
from ..format.descriptors import Compress, checked_compress
from ..format.folders import Folder
from ..format.tensors import Source
from ..frameworks.pretrained import with_settings
from ..storage import Location, Store
from . import history
from .coordinator import Coordinator, SavePlan, SingleProcess, Sources
from .directory import Directory
from .following import Follower
from .history import Entry
from .incremental import DataFiles
from .resolve import checkpoint_of, file_of, newest, steps_with_weights
from .retention import Retention
from .saves import Saves

Result = TypeVar("Result")


class Checkpoints:
    """A directory of checkpoints by step, with one writer and any number of readers.

    Close it, or use it in a `with` block.

    Args:
        directory: A path or an fsspec URL. It is made if it does not exist.
        keep_last: Retention: how many of the newest steps to keep. 0 keeps all.
        keep_every_hours: Also keep the first checkpoint after each such period, for good.
        compress: As for `save`.
        incremental: Write a tensor's content once, and refer to it for as long as it is unchanged.
        readonly: Take no lock and change nothing, so that a live run can be looked at.

    Raises:
        Locked: If another writer holds the directory.
        FileNotFoundError: If it is read-only and does not exist.
    """

    _is_dated = False
    """Whether each checkpoint says when it was saved, whatever retention needs."""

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
        """The step that the next save follows, or None until that is looked up."""
        self._known_step: int | None = None
        """A step that the caller has loaded or begun to save, and so may save again."""
        self._restored: Entry | None = None
        """The checkpoint that has been restored whole, until the next write."""
        self._process = os.getpid()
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

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for a background save, raise its error if it failed, and free the directory."""
        self._saves.close(self._unlock)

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
            step: A whole number from 0 up. One below the newest needs `rewind` first, and the
                newest itself must have been restored, loaded or saved through this object.
            tree, metadata: As for `tsf.save`.
            background: Save asynchronously: only copy the tree now, and write it on other threads.
                If the copy does not fit in memory, the save is done in the foreground.
            tag: A word such as "best". The newest checkpoint of each tag outlives retention.
            overlap: Tensors whose copy from a CUDA device, too, goes on after the return. Leave
                them unchanged until `wait_for_copy`.

        Raises:
            UnsupportedValue: If a value cannot be stored.
            ValueError: If the directory has a later step, or this one and it is not known here.
            Locked: If another job has taken the directory over, or it has been moved.
            OSError: If this save fails, or the background save before it has failed.
        """
        metadata = with_settings(tree, metadata)
        plan = self._plan(f"save(background={bool(background)})", step, tag, tree, metadata)
        write = partial(self._write, plan, operator.index(step), tag, self._retention)
        self._saves.save(plan, write, background=background, overlap=overlap)

    def wait_for_copy(self) -> bool:
        """Wait until the `overlap` tensors of the latest save may change.

        Returns:
            False if one of them changed before it was copied, so that the save was dropped.
        """
        return self._saves.wait_for_copy()

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it failed."""
        self._saves.wait()

    def steps(self, *, kept_weights: bool = False) -> list[int]:
        """List the checkpoints.

        Args:
            kept_weights: Also list the steps of which a run has kept only the weights.

        Returns:
            The committed steps in rising order, without those of abandoned attempts.
        """
        if kept_weights:
            return steps_with_weights(self._directory)
        return history.steps_of(self._directory.lineage(self._head))

    def path(self, step: int | None = None) -> Any:
        """Find a checkpoint's file.

        Args:
            step: Its step. The default is the newest.

        Returns:
            A `pathlib.Path`, or a URL as a string.

        Raises:
            FileNotFoundError: If there is no such checkpoint.
        """
        return self._directory.location(file_of(self._directory, step, self._head))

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

        def load(file: File) -> Any:
            return file.load(device=device, framework=framework)

        self.wait()
        if step is not None:
            self._coordinator.begin("load(step)")
            name = self._coordinator.lead(partial(file_of, self._directory, step, self._head))
            tree, self._known_step = self._read_file(load, name), step
            return tree
        if (found := self._read_newest(load, is_whole=True)) is None:
            raise FileNotFoundError(f"There is no checkpoint in {self._directory.root}.")
        return found[1]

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
        found = self._read_newest(lambda file: file.load_into(target, strict=strict), strict)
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
        found = self._read_newest(function)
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
        if not isinstance(to, str | os.PathLike):
            if not hasattr(to, "__index__"):
                raise TypeError(f"Rewind to a step or to a path, not to a {type(to).__name__}.")
            to = operator.index(to)
        self._coordinator.begin("rewind")
        find = partial(checkpoint_of, self._directory, to, self._head)
        self._head, self._last_step = self._entry_from_leader(find).sequence, None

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

        def fill(file: File) -> None:
            load_into_if_intact(file, target, *keys, strict=strict)

        follower = Follower(self._directory, self._coordinator, with_kept=keys[:1] == ("model",))
        yield from follower.follow(self._read_file, fill, every_seconds, timeout)

    def _take_directory(self) -> None:
        store, root = self._directory.store, self._directory.root
        if self._readonly:
            if not store.is_directory(root):
                raise FileNotFoundError(f"There is no directory of checkpoints at {root}.")
            return
        release = weakref.finalize(self, self._directory.take())
        release.atexit = False  # A background save may still be writing then.
        self._release = release
        self._clean()

    def _clean(self) -> None:
        self._directory.clean()

    @property
    def _owns(self) -> bool:
        """Whether this process has taken the directory. A forked child has not."""
        return self._release is not None and os.getpid() == self._process

    def _unlock(self) -> None:
        self._closed = True
        try:
            if self._owns:
                self._directory.finish()
        finally:
            free, self._release = self._release, None
            if free is not None:
                free()
            self._coordinator.close()

    def _read_file(self, function: Callable[[File], Result], name: str) -> Result:
        return self._read_at(function, self._directory.store, self._directory.path(name))

    def _read_at(self, function: Callable[[File], Result], store: Store, path: str) -> Result:
        """Call `function` on any file, in every process that shares the directory."""
        with ExitStack() as stack:
            opened = partial(open_file, store, path, rank=self._coordinator.rank)
            file = self._coordinator.each(lambda: stack.enter_context(opened()))
            return self._coordinator.each(lambda: function(file))

    def _read_newest(
        self, function: Callable[[File], Result], is_whole: bool = False
    ) -> tuple[Entry, Result] | None:
        """`is_whole` says that the function reads, and so verifies, all that a resume needs."""
        self.wait()
        self._coordinator.begin("restore, load or read")
        attempt, owns = partial(self._read_file, function), self._owns
        found = newest(self._directory, attempt, self._head, self._coordinator, sets_aside=owns)
        self._last_step = 0 if found is None else found[0].step
        if found is not None and is_whole:
            self._restored = found[0]
        return found

    def _require_writer(self) -> None:
        if self._readonly or self._closed:
            state = "was opened with readonly=True" if self._readonly else "has been closed"
            raise Error(f"Cannot save: {self._directory.root} {state}.")
        if os.getpid() != self._process:
            raise Locked(
                f"Cannot save: {self._directory.root} belongs to process {self._process}, from "
                "which this one was forked. Save there, or open a directory of its own here."
            )

    def _plan(
        self, call: str, step: int, tag: str | None, tree: Any, metadata: Mapping[Any, Any] | None
    ) -> SavePlan:
        """The first part of a save, which finds all that is wrong with it before any write."""
        self._require_writer()
        self.wait()
        self._coordinator.begin(call)
        plan, step = self._coordinator.plan(step, tag, tree, metadata), operator.index(step)
        if self._last_step is None or step < self._last_step:
            self._head = self._coordinator.lead(partial(self._head_for, step))
        self._known_step = step
        return plan

    def _head_for(self, step: int) -> int | None:
        """On the leader, before a save that does not simply follow our own: what it continues."""
        last = max(self.steps(), default=-1) if self._head is None else -1
        if step < last or step == last != self._known_step:
            self._directory.sync()  # The later step may be that of a job which has taken over.
            raise ValueError(
                f"Cannot save step {step}: {self._directory.root} has got as far as step {last}. "
                "To go on from there, restore before you save. To go back, call rewind() first. "
                "For a new run, use another directory."
            )
        return self._head

    def _before_writing(self) -> None:
        self._make_room(self._retention)

    def _make_room(self, retention: Retention) -> None:
        """On the leader: prune ahead of the first write, so that a lower `keep_last` makes room.

        A restore alone prunes nothing, since whoever only reads may not know the run's retention.
        """
        restored, self._restored = self._restored, None
        goes_on = restored and self._head in (None, restored.sequence)
        if goes_on and self._directory.lineage()[-1:] == [restored]:
            every_step = range(1 << 64)  # Only a save says which of the tagged are still wanted.
            self._directory.prune(replace(retention, pinned=every_step))

    def _write(
        self,
        plan: SavePlan,
        step: int,
        tag: str | None,
        retention: Retention,
        sources: Sources,
        replicas: Mapping[int, Source],
        before_commit: Callable[[], Folder | None] = lambda: None,
    ) -> None:
        """What follows planning and staging: write the data files, commit, and prune."""
        directory, has_data = self._directory, bool(self._incremental or self._coordinator.rank)

        def name() -> Entry:
            self._before_writing()
            return directory.next_entry(step, tag, self._head, has_data=has_data)

        entry, may_commit = self._entry_from_leader(name), False

        def commit(reports: list[Any]) -> None:
            nonlocal may_commit
            folder = before_commit()
            is_dated = self._is_dated or retention.keep_every_hours is not None
            clock = directory.next_clock() if is_dated else None
            encoded, may_commit = plan.assemble(reports), True
            directory.commit(
                encoded, entry.name, compress=self._compress, clock=clock, folder=folder
            )
            self._head = None
            directory.prune(retention, after_commit=True)

        try:
            self._coordinator.gather(
                lambda: plan.write_data(sources, replicas, self._data(), entry), commit
            )
        except BaseException as error:
            self._data_files = None
            if self._release is not None and isinstance(error, Locked):
                directory.withdraw(entry)
            elif self._release is not None and has_data:
                directory.discard(entry, may_commit)
            raise
        self._head, self._last_step = None, step

    def _entry_from_leader(self, find: Callable[[], Entry]) -> Entry:
        return history.named(self._coordinator.lead(lambda: find().name))

    def _data(self) -> DataFiles:
        if self._data_files is None:
            data_files = DataFiles(self._directory, self._compress, self._incremental)
            own = None, self._coordinator.rank and self._coordinator.rank[0]
            if self._incremental:
                found = self._directory.reusable_data(self._head)
                data_files.learn(name for name in found if history.data_rank(name) in own)
            self._data_files = data_files
        return self._data_files
