"""The files of a checkpoint directory: listing, committing, pruning and setting aside."""

import time
import warnings
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from .. import storage
from ..errors import Error
from ..format import manifest
from ..format.encoding import EncodedTree
from ..format.tensors import Reference
from ..pipeline.reader import ChunkReader
from ..pipeline.writer import write_file
from . import history
from .history import DATA, Clock, Entry, Retention


@dataclass(frozen=True)
class ManifestSummary:
    """What retention needs from a checkpoint's manifest."""

    locations: frozenset[str]
    clock: Clock | None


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

    def holds(self, location: storage.Location, entry: Entry) -> bool:
        """Whether the location, or a bare name, is this directory's file for the entry."""
        path = storage.locate(location)[1]
        same = path == entry.name or self.store.absolute(path) == self.store.absolute(
            self.path(entry.name)
        )
        return same and entry in self.entries()

    def commit(
        self,
        encoded: EncodedTree,
        name: str,
        *,
        compress: bool,
        exclusive: bool = True,
        clock: Clock | None = None,
    ) -> frozenset[str]:
        """Write a checkpoint's own file, if a reader could read it. Gives its data files."""
        references = [source for source in encoded.sources if isinstance(source, Reference)]
        locations = frozenset(reference.location for reference in references)
        self._require_visible(locations)
        total, path = sum(reference.nbytes for reference in references), self.path(name)
        manifest.check_inflation(total, map(self._size, sorted(locations)), path)
        write_file(encoded, self.store, path, compress=compress, exclusive=exclusive, clock=clock)
        if (entry := history.parse(name)) is not None:
            self._summaries[entry] = ManifestSummary(locations, clock)
        return locations

    def entries(self) -> list[Entry]:
        return history.entries_in(self.store.names(self.root))

    def data_files(self) -> dict[str, int]:
        """The sequence of each data file, by its location."""
        sequences = ((n, history.data_sequence(n)) for n in self.store.names(self.path(DATA)))
        return {f"{DATA}/{name}": number for name, number in sequences if number is not None}

    def next_entry(self, step: int, tag: str | None, head: int | None) -> Entry:
        """A name above all that have been used, which continues `head` or else the newest."""
        entries = self.entries()
        last = max([0, *(entry.sequence for entry in entries), *self.data_files().values()])
        after = None if head is None or head == last else head
        return Entry(last + 1, step, after, tag)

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

    def set_aside(self, entry: Entry) -> None:
        self.store.rename(self.path(entry.name), self.path(replace(entry, damaged=True).name))
        self._summaries.pop(entry, None)

    def clean(self) -> None:
        """Remove what a writer that died left behind."""
        self.store.sync(self.root)  # It may have died between a rename and its sync.
        self.store.clean(self.root)
        self.store.clean(self.path(DATA))
        self._free_data(self.entries())

    def prune(self, retention: Retention) -> None:
        """Call this only after a commit. The new checkpoint stands even if this fails."""
        try:
            entries = self.entries()
            expired = retention.expired(entries, self._clock)
            for entry in expired:
                self.store.remove(self.path(entry.name))
                self._summaries.pop(entry, None)
            self._free_data(list(set(entries) - set(expired)))
        except OSError as error:
            warnings.warn(f"Old checkpoints in {self.root} were not removed: {error}", stacklevel=2)

    def _require_visible(self, locations: frozenset[str]) -> None:
        """A listing can lag on a network file system, so files that it lacks are looked up."""
        folders = {location.rpartition("/")[0] for location in locations}
        listed = {f"{f}/{name}" for f in folders for name in self.store.names(self.path(f))}
        for location in sorted(locations - listed):
            try:
                self._size(location)
            except FileNotFoundError:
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
            except (Error, FileNotFoundError):
                return None
            file.reader.close()
            locations = frozenset(tensors.location for tensors in file.manifest.lists) - {""}
            self._summaries[entry] = ManifestSummary(locations, file.manifest.clock)
        return self._summaries[entry]

    def _free_data(self, kept: list[Entry]) -> None:
        unused = self.data_files()
        for entry in kept if unused else ():
            summary = self.summary(entry)
            # A manifest that cannot be read might refer to any file up to its own sequence.
            unknown = [name for name, n in unused.items() if not summary and n <= entry.sequence]
            for location in summary.locations if summary else unknown:
                unused.pop(location, None)
        if unused:
            self.store.sync(self.root)  # No manifest may come back after its data has gone.
        for location in unused:
            self.store.remove(self.path(location))
