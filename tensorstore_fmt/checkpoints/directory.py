"""The files of a checkpoint directory: listing, committing, pruning and setting aside."""

import math
import os
import time
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from .. import storage
from ..errors import Error, warn
from ..format import manifest
from ..format.descriptors import Compress
from ..format.encoding import EncodedTree
from ..format.folders import Folder, decode_folder
from ..format.tensors import Reference
from ..pipeline.reader import ChunkReader
from ..pipeline.writer import write_file
from ..runtime.threads import check_cancelled, map_on_threads, shielded
from . import history
from .checks import CHECKS
from .history import DATA, Clock, Entry
from .retention import Retention


@dataclass(frozen=True)
class ManifestSummary:
    """What retention needs from a checkpoint's manifest."""

    locations: frozenset[str]
    clock: Clock | None
    folder: Folder | None
    """Without its links."""


class Directory:
    """The files of one directory of checkpoints. It remembers what their manifests said."""

    def __init__(self, location: storage.Location) -> None:
        self.store, self.root = storage.locate(location)
        self.root = self.store.absolute(self.root)  # The script may change its directory later.
        self._summaries: dict[Entry, ManifestSummary] = {}

    def path(self, name: str) -> str:
        return self.store.join(self.root, name)

    def location(self, name: str) -> Any:
        """A file's path or URL as users can pass it on."""
        return self.store.public(self.path(name))

    def entry_at(self, location: storage.Location) -> Entry | None:
        """The checkpoint of this directory that a location, or a bare name, is the file of."""
        path = storage.locate(location)[1]
        if (entry := history.parse(os.path.basename(path))) is None or entry.damaged:
            return None
        own = self.store.absolute(self.path(entry.name))
        is_here = path == entry.name or self.store.absolute(path) == own
        return entry if is_here and entry in self.entries() else None

    def commit(
        self,
        encoded: EncodedTree,
        name: str,
        *,
        compress: Compress,
        exclusive: bool = True,
        clock: Clock | None = None,
        folder: Folder | None = None,
    ) -> None:
        """Write a checkpoint's own file, if a reader could read it."""
        references = [source for source in encoded.sources if isinstance(source, Reference)]
        groups = {id(one.also_in): one.also_in for one in references}.values()
        others = (location for group in groups for location, _ in group)
        locations = frozenset([*(one.location for one in references), *others])
        self._require_visible(locations)
        total = sum(one.nbytes * (1 + len(one.also_in)) for one in references)
        path = self.path(name)
        manifest.check_inflation(total, map(self._size, sorted(locations)), path)
        if folder is not None:
            encoded, folder = replace(encoded, folder=folder.encoded()), folder._replace(links=())
        write_file(encoded, self.store, path, compress=compress, exclusive=exclusive, clock=clock)
        if (entry := history.parse(name)) is not None:
            self._summaries[entry] = ManifestSummary(locations, clock, folder)

    def copy(self, source: Entry, target: Entry) -> None:
        """Commit the same bytes under a new name."""

        def write() -> None:
            with closing(self.store.open_reader(self.path(source.name))) as reader:
                options = storage.WriteOptions(exclusive=True, size=reader.size)
                with self.store.create(self.path(target.name), options) as output:
                    for at in range(0, reader.size, reader.window):
                        check_cancelled()
                        output.write(reader.read(at, min(reader.window, reader.size - at)))

        shielded(write)

    def has(self, location: str) -> bool:
        folder, _, name = location.rpartition("/")
        return name in self.store.names(self.path(folder) if folder else self.root)

    def entries(self) -> list[Entry]:
        return history.entries_in(self.store.names(self.root))

    def lineage(self, head: int | None = None) -> list[Entry]:
        return history.lineage(self.entries(), head)

    def data_files(self) -> dict[str, int]:
        """The sequence of each data file, by its location."""
        sequences = ((n, history.data_sequence(n)) for n in self.store.names(self.path(DATA)))
        return {f"{DATA}/{name}": number for name, number in sequences if number is not None}

    def next_entry(self, step: int, tag: str | None, head: int | None) -> Entry:
        """Claim a name above all that have been used, which continues `head` or else the newest."""
        entries, claims = self._listing()
        newest = entries[-1].sequence if entries else 0
        last = max([newest, *claims, *self.data_files().values()])
        if head is None and max(claims, default=0) > newest:
            head = newest  # A commit that may still arrive is left out of the history.
        if self.store.writes_can_be_late:
            self.store.touch(self.path(history.claim_name(last + 1)))
        return Entry(last + 1, step, None if head == last else head, tag)

    def reusable_data(self, head: int | None) -> frozenset[str]:
        """The data files that a new writer may refer to: those of the checkpoint it continues."""
        entries = self.entries()
        line = history.lineage(entries, head)
        # An earlier owner's requests may still remove any data but that of the newest.
        if not line or (self.store.writes_can_be_late and line[-1] != entries[-1]):
            return frozenset()
        summary = self.summary(line[-1])
        return summary.locations if summary else frozenset()

    def next_clock(self) -> Clock:
        now = time.time()
        for entry in reversed(self.entries()):
            if not entry.damaged and (summary := self.summary(entry)) and summary.clock is not None:
                return summary.clock[0], now
        return now, now

    def summary(self, entry: Entry) -> ManifestSummary | None:
        """None if the manifest cannot be read."""
        try:
            return self._summary_unless_damaged(entry)
        except OSError:
            return None

    def folders(self) -> dict[Entry, Folder]:
        """Those checkpoints that name a folder, oldest first."""
        found = ((entry, self._summary_unless_damaged(entry)) for entry in self.entries())
        return {entry: one.folder for entry, one in found if one and one.folder}

    def remove(self, entry: Entry) -> None:
        self.store.remove(self.path(entry.name))
        self._summaries.pop(entry, None)

    def set_aside(self, entry: Entry) -> None:
        self.store.rename(self.path(entry.name), self.path(replace(entry, damaged=True).name))
        self._summaries.pop(entry, None)

    def clean(self) -> None:
        """Remove what a writer that died left behind."""
        self.store.sync(self.root)  # It may have died between a rename and its sync.
        self.store.clean(self.root)
        self.store.clean(self.path(DATA))
        # Where listings are slow, that is left to the first save, which prunes anyway.
        if self.store.requests == 1:
            self.store.clean(self.path(CHECKS))
            self._free_data(*self._listing())

    def discard(self, failed: Entry, may_commit: bool) -> None:
        """Remove the data files of a save that failed. The next save or start tries again."""
        if not (may_commit and self.store.writes_can_be_late):
            with suppress(Error, OSError):
                entries, claims = self._listing()
                self._free_data(entries, claims - {failed.sequence})

    def withdraw(self, late: Entry) -> None:
        """After a takeover, remove our last commit if the new owner has gone on without it."""
        with suppress(Error, OSError):
            entries = self.entries()
            is_in_use = late in history.lineage(entries) and self._is_whole(late, self.data_files)
            if late in entries and not is_in_use:
                self.store.remove(self.path(late.name), as_owner=False)

    def prune(self, retention: Retention) -> None:
        """Call this only after a commit. The new checkpoint stands even if this fails."""
        is_whole = partial(self._is_whole, data_files=cache(self.data_files))
        try:
            entries, claims = self._listing()
            settled = {claim for claim in claims if entries and claim <= entries[-1].sequence}
            for claim in sorted(settled):
                self.store.remove(self.path(history.claim_name(claim)))
            if retention.keep_last and retention.keep_every_hours and self.store.requests > 1:
                self._summaries_of([entry for entry in entries if not entry.damaged])
            expired = retention.expired(entries, self._clock, is_whole)
            for entry in expired:
                self.remove(entry)
            self._free_data(list(set(entries) - set(expired)), claims - settled)
        except OSError as error:
            warn(f"Old checkpoints in {self.root} were not removed: {error}")

    def _is_whole(self, entry: Entry, data_files: Callable[[], Collection[str]]) -> bool:
        summary = self._summary_unless_damaged(entry)
        return summary is not None and all(name in data_files() for name in summary.locations)

    def _listing(self) -> tuple[list[Entry], set[int]]:
        names = self.store.names(self.root)
        return history.entries_in(names), history.claims_in(names)

    def _require_visible(self, locations: frozenset[str]) -> None:
        """A listing can lag on a network file system, so files that it lacks are looked up."""
        folders = {location.rpartition("/")[0] for location in locations}
        listed = {f"{f}/{name}" for f in folders for name in self.store.names(self.path(f))}
        for location in sorted(locations - listed):
            try:
                self._size(location)
            except FileNotFoundError:
                self.store.sync(self.root)  # It raises Locked if a takeover is the cause.
                raise Error(
                    f"{self.path(location)} was written for this save, and rank 0 cannot see it, "
                    "so nothing was committed. All ranks need one directory, on a shared file "
                    "system or an object store, that no other job is saving to."
                ) from None

    def _size(self, location: str) -> int:
        with closing(self.store.open_reader(self.path(location))) as reader:
            return reader.size

    def _clock(self, entry: Entry) -> Clock | None:
        # An I/O error stops the pruning: it must not cost a checkpoint that is kept by the hour.
        summary = self._summary_unless_damaged(entry)
        return None if summary is None else summary.clock

    def _summary_unless_damaged(self, entry: Entry) -> ManifestSummary | None:
        if entry not in self._summaries:
            try:
                file = ChunkReader(self.store.open_reader(self.path(entry.name)))
                file.reader.close()
                field = file.manifest.folder
                folder = None if field is None else decode_folder(field, with_links=False)
            except (Error, FileNotFoundError, manifest.FormatViolation):
                return None
            locations = frozenset(file.manifest.files())
            self._summaries[entry] = ManifestSummary(locations, file.manifest.clock, folder)
        return self._summaries[entry]

    def _free_data(self, kept: list[Entry], claims: Collection[int]) -> None:
        """The data of a claimed sequence stays, because its commit may still arrive."""
        # A checkpoint refers to the data that was written for it, so no manifest need say so.
        in_use = {*claims, *(entry.sequence for entry in kept)}
        unused = {name: n for name, n in self.data_files().items() if n not in in_use}
        oldest = min(unused.values(), default=math.inf)
        later = sorted((e for e in kept if e.sequence >= oldest), key=lambda e: -e.sequence)
        # The newest alone mostly settles it.
        for batch in (later[:1], later[1:]):
            for entry, summary in self._summaries_of(batch if unused else []):
                # A manifest that cannot be read might refer to any file up to its own sequence.
                unknown = [
                    name for name, n in unused.items() if not summary and n <= entry.sequence
                ]
                for location in summary.locations if summary else unknown:
                    unused.pop(location, None)
        if unused:
            self.store.sync(self.root)  # No manifest may come back after its data has gone.
        map_on_threads(self.store.remove, list(map(self.path, unused)), self.store.requests)

    def _summaries_of(self, entries: list[Entry]) -> list[tuple[Entry, ManifestSummary | None]]:
        unread = [entry for entry in entries if entry not in self._summaries]
        map_on_threads(self.summary, unread, self.store.requests)
        return [(entry, self._summaries.get(entry)) for entry in entries]
