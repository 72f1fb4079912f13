"""The files of a checkpoint directory: listing, committing, pruning and setting aside."""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from .. import storage
from ..errors import Error, warn
from ..file import File, open_file
from ..format import manifest
from ..format.descriptors import Compress
from ..format.encoding import EncodedTree
from ..format.folders import Folder, decode_folder
from ..format.tensors import Reference
from ..pipeline.bases import IN_USE
from ..pipeline.reader import ChunkReader
from ..pipeline.writer import write_file
from ..runtime.threads import map_on_threads, shielded
from ..storage.local import LocalStore
from ..storage.locks import LocalOwner
from ..storage.protocols import copy, file_size
from ..storage.retries import repeat_if_lost
from . import history
from .checks import CHECKS
from .history import DATA, Clock, Entry, Listing
from .relisting import MANY_FILES, Relisting
from .retention import KEEP_ALL, ManifestSummary, Removable, Retention, what_may_go


class Directory:
    """The files of one directory of checkpoints. It remembers what their manifests said."""

    def __init__(self, location: storage.Location) -> None:
        self.store, self.root = storage.locate(location)
        self.root = self.store.absolute(self.root)  # The script may change its directory later.
        self.is_local = isinstance(self.store, LocalStore)
        self._summaries: dict[Entry, ManifestSummary] = {}
        self._owner: LocalOwner | None = None
        self._above = 0
        self._relisting = Relisting(self.store, self.root, self.path(DATA))
        self._listing = Listing.of([])
        """The last listing, and what this owner's saves have done since."""
        self._is_remembered = False
        """The save under way has made no listing of its own."""
        self._put_off: Retention | None = None
        self._counts: dict[str, int] = {}
        """How many files each folder had when `missing` last listed it."""

    def path(self, name: str) -> str:
        return self.store.join(self.root, name)

    def location(self, name: str | None = None) -> Any:
        """The path or URL of a file, or of the directory itself, as users can pass it on."""
        return self.store.public(self.root if name is None else self.path(name))

    def open(self, name: str) -> File:
        return open_file(self.store, self.path(name))

    def entry_at(self, location: storage.Location) -> Entry | None:
        """The checkpoint of this directory that a location, or a bare name, is the file of."""
        path = storage.locate(location)[1]
        if (entry := history.parse(os.path.basename(path))) is None or entry.damaged:
            return None
        own = self.store.absolute(self.path(entry.name))
        is_here = path == entry.name or self.store.absolute(path) == own
        return entry if is_here and entry in self.entries() else None

    # Owning

    def take(self) -> Callable[[], None]:
        """Become the one owner, or raise `Locked`. Gives what frees the directory."""
        self.store.make_directory(self.root)
        release = self.store.lock(self.root)
        self._owner = release if isinstance(release, LocalOwner) else None
        return release

    def check(self) -> None:
        """Raise `Locked` if another job has the directory. A remote store does so by itself."""
        if self._owner is not None:
            self._owner.check()

    @contextmanager
    def _committing(self) -> Iterator[None]:
        """Check around the writing of a file, which must `check` once more before its commit."""
        self.check()
        try:
            yield
        except (FileExistsError, FileNotFoundError):
            self.check()  # A new owner takes names, and removes unfinished files.
            raise
        self.check()

    def sync(self) -> None:
        """Make the removals so far last. On any store, it raises `Locked` after a takeover."""
        self.check()
        self.store.sync(self.root)

    # Writing

    def write(self, encoded: EncodedTree, name: str, **options: Any) -> None:
        """Commit a file, unless another job has the directory. The options are `write_file`'s."""
        with self._committing():
            write_file(encoded, self.store, self.path(name), before_commit=self.check, **options)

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
        manifest.check_inflation(total, map(self._size, sorted(locations)), self.path(name))
        if folder is not None:
            encoded, folder = replace(encoded, folder=folder.encoded()), folder._replace(links=())
        self.write(encoded, name, compress=compress, exclusive=exclusive, clock=clock)
        if (entry := history.parse(name)) is not None:
            self._summaries[entry] = ManifestSummary(locations, clock, folder)
            self._listing.entries.append(entry)
            self._listing.data |= history.data_in(locations)

    def copy(self, source: Entry, target: Entry) -> None:
        """Commit the same bytes under a new name."""

        def write() -> None:
            with closing(self.store.open_reader(self.path(source.name))) as reader:
                options = storage.WriteOptions(exclusive=True, size=reader.size)
                with self.store.create(self.path(target.name), options) as output:
                    copy(reader, output)
                    self.check()

        with self._committing():
            shielded(lambda: repeat_if_lost(write))

    def number_above(self, sequence: int) -> None:
        """Give no checkpoint a sequence up to this one, which has a meaning elsewhere."""
        self._above = max(self._above, sequence)

    def next_entry(
        self, step: int, tag: str | None, head: int | None, *, has_data: bool = False
    ) -> Entry:
        """Claim a name above all that have been used, which continues `head` or else the newest."""
        self.check()
        self._is_remembered = not self._relisting.is_due()
        listing = self._listing if self._is_remembered else self.listing()
        last, can_be_late = max(listing.last, self._above), self.store.writes_can_be_late
        if head is None and can_be_late and max(listing.claims, default=0) > listing.newest:
            head = listing.newest  # A commit that may still arrive is left out of the history.
        if not listing.entries:
            self._spare_earlier_data(listing)
        listing.last = last + 1
        if can_be_late or has_data:
            self.store.touch(self.path(history.claim_name(last + 1)))
            listing.claims.add(last + 1)
            if not (can_be_late or listing.entries):
                self.sync()  # Or a power cut would make its data look like an earlier run's.
        return Entry(last + 1, step, None if head == last else head, tag)

    def next_clock(self) -> Clock:
        now = time.time()
        for entry in (one for one in reversed(self._listing.entries) if not one.damaged):
            if (summary := self.summaries([entry])[0]) and summary.clock is not None:
                return summary.clock[0], now
        return now, now

    def _spare_earlier_data(self, listing: Listing) -> None:
        """Data that has neither a checkpoint nor a claim is that of a run which has lost them."""
        last = max(set(listing.data.values()) - listing.claims, default=0)
        if last > listing.earlier:
            self.store.touch(self.path(history.earlier_location(last)))
            self.store.sync(self.path(DATA))
            listing.earlier = last

    def _require_visible(self, locations: frozenset[str]) -> None:
        for location in self.missing(locations):
            self.sync()
            raise Error(
                f"{self.path(location)} was written for this save, and rank 0 cannot see it, "
                "so nothing was committed. All ranks need one directory, on a shared file "
                "system or an object store, that no other job is saving to."
            )

    # Looking

    def has(self, location: str) -> bool:
        folder, _, name = location.rpartition("/")
        return name in self.store.names(self.path(folder) if folder else self.root)

    def entries(self) -> list[Entry]:
        return history.entries_in(self.store.names(self.root))

    def lineage(self, head: int | None = None) -> list[Entry]:
        return history.lineage(self.entries(), head)

    def newest_sequence(self) -> int:
        """That of the newest checkpoint, or 0 if there is none."""
        return max((entry.sequence for entry in self.entries()), default=0)

    def listing(self) -> Listing:
        """List the directory and its data files now. No save may be under way beside this."""
        names, data = self.store.names(self.root), self.store.names(self.path(DATA))
        self._listing = Listing.of(names, data)
        # Retention waits for a listing only where the checkpoints themselves are many.
        count = len(self._listing.entries)
        self._relisting.listed(count if count >= MANY_FILES else len(names) + len(data))
        return self._listing

    def missing(self, locations: Collection[str]) -> list[str]:
        """Those of these files in subfolders that are not there now."""
        doubtful = set(locations)
        for folder in {location.rpartition("/")[0] for location in locations}:
            if self._counts.get(folder, 0) < MANY_FILES * len(locations):
                names = self.store.names(self.path(folder))
                self._counts[folder] = len(names)
                doubtful -= {f"{folder}/{name}" for name in names}
        # A listing can lag on a network file system, so what it lacks is looked up too.
        return self._absent(sorted(doubtful))

    def reusable_data(self, head: int | None) -> frozenset[str]:
        """The data files that a new writer may refer to: those of the checkpoint it continues."""
        entries = self.entries()
        line = history.lineage(entries, head)
        # An earlier owner's requests may still remove any data but that of the newest.
        if not line or (self.store.writes_can_be_late and line[-1] != entries[-1]):
            return frozenset()
        summary = self.summaries(line[-1:])[0]
        return summary.locations if summary else frozenset()

    def folders(self) -> dict[Entry, Folder]:
        """Those checkpoints that name a folder, oldest first."""
        found = ((entry, self.summary(entry)) for entry in self.entries())
        return {entry: one.folder for entry, one in found if one and one.folder}

    def summary(self, entry: Entry) -> ManifestSummary | None:
        """None if the manifest is damaged."""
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

    def summaries(self, entries: list[Entry]) -> list[ManifestSummary | None]:
        """None for each manifest that cannot be read."""

        def read(entry: Entry) -> None:
            with suppress(OSError):
                self.summary(entry)

        unread = [entry for entry in entries if entry not in self._summaries]
        map_on_threads(read, unread, self.store.requests)
        return list(map(self._summaries.get, entries))

    def _size(self, location: str) -> int:
        return file_size(self.store, self.path(location))

    def _absent(self, locations: list[str]) -> list[str]:
        def if_absent(location: str) -> str | None:
            try:
                self._size(location)
            except FileNotFoundError:
                return location
            return None

        return list(filter(None, map_on_threads(if_absent, locations, self.store.requests)))

    # Removing

    def remove(self, entry: Entry) -> None:
        self.check()
        self.store.remove(self.path(entry.name))
        self._summaries.pop(entry, None)

    def set_aside(self, entry: Entry) -> None:
        self.check()
        self.store.rename(self.path(entry.name), self.path(replace(entry, damaged=True).name))
        self._summaries.pop(entry, None)
        self._relisting.listed(0)

    def clean(self) -> None:
        """Remove what a writer that died left behind, and what one that lives is writing."""
        self.sync()  # It may have died between a rename and its sync.
        self.store.clean(self.root)
        self.store.clean(self.path(DATA))
        # Where listings are slow, that is left to the first save, which prunes anyway.
        if self.store.requests == 1:
            self.store.clean(self.path(CHECKS))
            self._remove(self._decide(self.listing(), KEEP_ALL))

    def discard(self, failed: Entry, may_commit: bool) -> None:
        """Remove the data files of a save that failed. The next save or start tries again."""
        if not (may_commit and self.store.writes_can_be_late):
            with suppress(Error, OSError):
                self._remove(self._decide(self.listing(), KEEP_ALL, failed.sequence))

    def withdraw(self, late: Entry) -> None:
        """After a takeover, remove our last commit if the new owner has gone on without it."""
        # On a file system no commit comes late, and the name may by now be the new owner's.
        with suppress(Error, OSError):
            if self.store.writes_can_be_late and late in (entries := self.entries()):
                summary = self.summary(late) if late in history.lineage(entries) else None
                if summary is None or self.missing(summary.locations):
                    self.store.remove(self.path(late.name), as_owner=False)

    def prune(self, retention: Retention, *, after_commit: bool = False) -> None:
        """Call this only once the newest checkpoint is known to be whole. That always stands."""
        is_remembered, self._put_off = after_commit and self._is_remembered, None
        try:
            listing = self._listing if is_remembered else self.listing()
            if is_remembered and len(listing.entries) > MANY_FILES:
                self._put_off, removable = retention, Removable(sorted(listing.claims), [], [])
            else:
                removable = self._decide(listing, retention)
                if is_remembered and not self._is_still_right(removable):
                    removable = self._decide(self.listing(), retention)
            self._remove(removable)
            self._relisting.saved()
        except OSError as error:
            warn(f"Old checkpoints in {self.root} were not removed: {error}")

    def finish(self) -> None:
        """Do the pruning that has waited for a listing."""
        if self._put_off is not None:
            with suppress(Error):  # Another job has the directory, and does it.
                self.prune(self._put_off)

    def _decide(self, listing: Listing, retention: Retention, failed: int = 0) -> Removable:
        under_way = listing.claims - {failed} if self.store.writes_can_be_late else ()
        return what_may_go(listing, retention, self, under_way)

    def _is_still_right(self, removable: Removable) -> bool:
        """Whether the files that stay are there, and none of the others has become a base."""
        going = {entry.name for entry in removable.checkpoints}
        staying = [entry.name for entry in self._listing.entries if entry.name not in going]
        are_bases = (self.store.is_directory(self.path(name + IN_USE)) for name in going)
        return not going or not (any(are_bases) or self._absent(staying))

    def _remove(self, removable: Removable) -> None:
        listing = self._listing
        for claim in removable.claims:
            self.check()
            self.store.remove(self.path(history.claim_name(claim)))
            listing.claims.remove(claim)
        for entry in removable.checkpoints:
            self.remove(entry)
        if going := set(removable.checkpoints):
            listing.entries = [entry for entry in listing.entries if entry not in going]
        if removable.data:
            self.sync()  # No manifest may come back after its data has gone.
        map_on_threads(self.store.remove, list(map(self.path, removable.data)), self.store.requests)
        for location in removable.data:
            del listing.data[location]
