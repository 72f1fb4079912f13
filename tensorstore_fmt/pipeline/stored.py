"""An open checkpoint as a tree of unread tensors, and the extents that hold any part of one."""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import chain
from math import prod
from typing import Any, NamedTuple

from ..errors import CorruptFile, MissingFile, some
from ..format import boxes
from ..format.decoding import decode_tree
from ..format.descriptors import CHUNK_BYTES, OtherFiles, ScalarType, TensorDescriptor
from ..format.folders import decode_folder
from ..format.grids import Grid
from ..format.header import HEADER_BYTES
from ..format.manifest import PACKED_FILES, REFERENCES, FormatViolation, Manifest, check_inflation
from ..format.tensors import Contiguous, LazyTensor, LiveTensor, TensorOptions, as_block
from ..format.tree import KeyPath, show, tensors
from ..runtime import gc_pause
from ..runtime.threads import map_on_threads
from ..storage import Reader, Store
from . import bases
from .folder_files import FolderFiles
from .reader import ChunkCache, ChunkReader, DamagedChunk, Extent, Window, read_windows

Extents = defaultdict[str, list[Extent]]
"""What to read, by location. The checkpoint's own file has the location ""."""

# A checkpoint from thousands of ranks has more files than a process may hold open.
_MAX_OPEN = 64
# A remote one holds only its last 64 KiB, and is slow to open again.
_MAX_OPEN_REMOTELY = 256


class FileSet:
    """A checkpoint's own file and the files that it refers to, which open when first needed.

    `tree` has a `StoredTensor` for each tensor.
    """

    @gc_pause.paused
    def __init__(
        self,
        reader: Reader,
        open_beside: Callable[[str], Reader],
        open_base: bases.BaseOpener | None = None,
    ) -> None:
        self.root = ChunkReader(reader, base=partial(FileSet._get_base, weakref.proxy(self)))
        self._open_base = open_base
        self._base: bases.OpenBase | None = None
        self.name = reader.name
        self._open_beside = open_beside
        self._files = self.root.manifest.files()
        self.needs_others = bool(self._files or self.root.manifest.base)
        self._open: OrderedDict[str, ChunkReader] = OrderedDict()
        self._most_open = _MAX_OPEN if reader.requests == 1 else _MAX_OPEN_REMOTELY
        self._checked = {""}
        self._lock = threading.Lock()
        self._cache = ChunkCache()
        self._closed = False
        self.folder: FolderFiles | None = None
        self.metadata: dict[Any, Any]
        # Any number of references can share the same bytes. A modest total opens no file.
        referred = sum(
            sum(t.byte_length for t in entry.tensors)
            * (1 + len(self.root.manifest.copies.get(n, ())))
            for n, entry in enumerate(self.root.manifest.lists)
            if entry.location
        )
        sizes = (self.get(location).reader.size for location in self._files)
        try:
            if referred:
                check_inflation(referred, sizes, self.name)
            self.tree, self.metadata = self._decode({})
            self.packed_files = self.metadata.pop(PACKED_FILES, None)
        except BaseException:
            self.close()
            raise

    @classmethod
    def open(cls, store: Store, path: str) -> FileSet:
        return cls(
            store.open_reader(path), lambda name: store.open_reader(store.beside(path, name))
        )

    @property
    def locations(self) -> list[str]:
        return list(self._files)

    def tree_of_rank(self, rank: int, world_size: int) -> Any:
        """`tree`, with this rank's own tensors where the ranks' replicas differed."""
        replicas = self.root.manifest.replicas
        if replicas is None or replicas.world_size != world_size:
            return self.tree
        own = {number: other for owner, number, other in replicas.rows if owner == rank}
        return self._decode(own)[0] if own else self.tree

    def differing_in(self, tree: Any) -> list[KeyPath]:
        """The tensors in a part of `tree` of which some rank had another."""
        return [
            path
            for path, tensor in tensors(tree)
            if isinstance(tensor, StoredTensor)
            and any(place in self._differing for _, place in tensor.shards_in(None))
        ]

    @cached_property
    def _differing(self) -> set[Place]:
        places, replicas = _places(self.root.manifest), self.root.manifest.replicas
        return {places[number] for _, number, _ in (replicas.rows if replicas else ())}

    def _decode(self, replaced: Mapping[int, int]) -> tuple[Any, Any]:
        tree, metadata = decode_tree(self.root.manifest, _Table(self, replaced), self.name)
        if (field := self.root.manifest.folder) is not None:
            try:
                record = decode_folder(field)
                self.folder = self.folder or FolderFiles(record, self._open_beside, self.name)
                self.folder.fill_in(tree)
            except FormatViolation as violation:
                raise violation.in_file(self.name) from None
        return tree, metadata

    def get(self, location: str) -> ChunkReader:
        if self._closed:
            raise ValueError(f"{self.name} has been closed. Read inside its with block.")
        if not location:
            return self.root
        with self._lock:
            file = self._open.get(location)
        file = file or self._open_referred(location)  # Others can be opened meanwhile.
        with self._lock:
            self._open[location] = file
            self._open.move_to_end(location)
            self._checked.add(location)
            if len(self._open) > self._most_open:
                self._open.popitem(last=False)  # It closes when its last reader is done.
        return file

    def require(self, locations: Iterable[str]) -> None:
        """Make sure that each file is there, is the right one and holds what is claimed of it."""
        locations = dict.fromkeys(locations)
        if "" in locations and self.root.manifest.base is not None:
            self._get_base()
        if unchecked := [one for one in locations if one not in self._checked]:
            map_on_threads(lambda one: bool(self.get(one)), unchecked, self.root.reader.requests)

    def read(
        self,
        extents: Mapping[str, list[Extent] | None],
        verify: bool = True,
        mapped: Mapping[str, memoryview] | None = None,
    ) -> None:
        """None stands for all of a file's data, which is only checked.

        The files in `mapped` are read from there.
        """

        def windows_of(location: str) -> list[Window]:
            file, wanted = self.get(location), extents[location]
            wanted = file.everything() if wanted is None else wanted
            return file.windows(wanted, mapped.get(location) if mapped else None)

        locations, requests = list(extents), self.root.reader.requests
        try:
            only = extents[locations[0]] or [] if len(locations) == 1 else []
            if len(only) == 1 and self.get(locations[0]).read_part(only[0], verify, self._cache):
                return
            for first in range(0, len(locations), self._most_open):
                batch = locations[first : first + self._most_open]
                read_windows(list(chain(*map_on_threads(windows_of, batch, requests))), verify)
        except DamagedChunk as error:
            raise self._with_names([error]) from None

    def verify(self) -> None:
        """Check all the data of all the files. An error names the tensors of every bad chunk."""
        locations = ["", *self._files]
        try:
            self.read(dict.fromkeys(locations))
        except CorruptFile as first:
            if type(first) is CorruptFile and (
                errors := [one for at in locations for one in self.get(at).damaged_chunks()]
            ):
                raise self._with_names(errors) from None
            raise

    def stream(self, extents: Mapping[str, list[Extent]]) -> None:
        """For many small reads in a row, which keep their last chunk."""
        try:
            for location, wanted in extents.items():
                self.get(location).stream(wanted, self._cache)
        except DamagedChunk as error:
            raise self._with_names([error]) from None

    def close(self) -> None:
        self._closed = True
        for file in filter(None, (self.root, self._base, *self._open.values())):
            file.close()
        self._open.clear()
        if self.folder is not None:
            self.folder.close()
        # Its tensors refer back to this object, and no cycle may wait for the collector.
        self._cache, self.tree = ChunkCache(), None

    def _get_base(self) -> bases.OpenBase:
        with self._lock:
            if self._base is None:
                self._base = bases.open_for_reading(self.root, self._open_beside, self._open_base)
            return self._base

    def _with_names(self, errors: list[DamagedChunk]) -> CorruptFile:
        """The errors of one file are in the order of their chunks."""
        damaged: defaultdict[str, list[range]] = defaultdict(list)
        for error in errors:
            damaged[error.location].append(error.addresses)

        def is_hit(place: Place) -> bool:
            ranges = damaged[place.location]
            at = bisect_right(ranges, place.start, key=lambda one: one.stop)
            end = place.start + place.descriptor.byte_length
            return at < len(ranges) and max(ranges[at].start, place.start) < end

        names = [
            show(path)
            for path, tensor in tensors(self.tree)
            if isinstance(tensor, StoredTensor)
            and any(is_hit(place) for _, place in tensor.shards_in(None))
        ]
        more = f", and {len(errors) - 1:,} more cannot be read" * (len(errors) > 1)
        held = f" ({some(names, 4)})" if names else ""
        return CorruptFile(f"{errors[0]}{more}{held}. Tensors in intact chunks can be read.")

    def _open_referred(self, location: str) -> ChunkReader:
        name = self.name
        try:
            file = ChunkReader(self._open_beside(location), location)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno not in bases.ABSENT:
                raise
            raise MissingFile(
                f"{name} needs {location!r}, which is missing. Copy the whole directory, or make "
                "a standalone file with `tsf pack` where the directory is whole."
            ) from None
        try:
            for digest, lists in self._files[location]:
                if digest != file.digest:
                    raise MissingFile(
                        f"{name} needs {location!r}, and a different file has taken that name."
                    )
                if not all(
                    HEADER_BYTES <= e.byte_offset <= file.end - e.byte_length for e in lists
                ):
                    raise FormatViolation(f"a list lies outside the data of {location!r}").in_file(
                        name
                    )
            if REFERENCES in file.manifest.features or file.manifest.base or file.manifest.folder:
                raise FormatViolation(f"it refers to {location!r}, which refers further").in_file(
                    name
                )
        except BaseException:
            file.reader.close()
            raise
        return file


class Place(NamedTuple):
    """Where a tensor or a shard lies: the file, the address in it, and its shape."""

    location: str
    start: int
    descriptor: TensorDescriptor


_Shard = tuple[boxes.Box | None, Place]
"""It has no box if it is the whole tensor."""


class StoredTensor(LazyTensor):
    """A tensor in a `.tsf` file. It is valid while the file is open, and can be saved."""

    __slots__ = ("_find", "files", "place")

    def __init__(
        self,
        files: FileSet,
        descriptor: TensorDescriptor,
        place: Place | None,
        identity: Hashable,
        options: TensorOptions,
        find: Callable[[boxes.Box | None], Iterable[_Shard]] | None = None,
    ) -> None:
        """A tensor has a `place`, or else it is sharded, and `find` does what `shards_in` does."""
        self.dims, self.data_type = descriptor.dims, descriptor.data_type
        self.nbytes, self.identity, self.options = descriptor.byte_length, identity, options
        self.files, self.place, self._find = files, place, find

    def shards_in(self, selection: boxes.Box | None) -> Iterable[_Shard]:
        """At least those that the selection meets. A tensor that is stored whole has one."""
        if self._find is not None:
            return self._find(selection)
        assert self.place is not None
        return [(None, self.place)]

    @property
    def descriptor(self) -> TensorDescriptor:
        return super().descriptor if (place := self.place) is None else place.descriptor

    def read(self, start: int, out: memoryview) -> None:
        """Fill `out` with verified row-major bytes, whole elements only."""
        if start < 0 or start + len(out) > self.nbytes:
            raise ValueError(f"{self!r} has no bytes {start} to {start + len(out)}.")
        extents: Extents = defaultdict(list)
        if (place := self.place) is not None:
            sink = Contiguous((len(out),), ScalarType.uint8, out)
            extents[place.location].append((place.start + start, len(out), sink, 0))
        else:
            for box, part in boxes.cover_bytes(self.dims, self.data_type.itemsize, start, out):
                self.add_extents(extents, Contiguous(boxes.shape(box), self.data_type, part), box)
        self.files.stream(extents)

    def add_extents(
        self, extents: Extents, target: LiveTensor, selection: boxes.Box | None
    ) -> None:
        """Plan to fill `target` with the selection, or with the whole tensor."""
        if selection is None and (place := self.place) is not None and self.nbytes:
            extents[place.location].append((place.start, self.nbytes, target, 0))
            return
        for cell, place in self.shards_in(selection):
            if found := extents_at(place, cell, target, selection):
                extents[place.location] += found


def extents_at(
    place: Place, cell: boxes.Box | None, target: LiveTensor, selection: boxes.Box | None
) -> list[Extent]:
    """What one shard, or with no cell a whole tensor, gives to a target that takes a selection."""
    if not target.nbytes:
        return []
    if cell is None:
        dims, itemsize = place.descriptor.dims, target.data_type.itemsize
        span = range(prod(dims)) if selection is None else boxes.span(dims, selection)
        if len(span) * itemsize == target.nbytes:
            return [(place.start + span.start * itemsize, target.nbytes, target, 0)]
    held = boxes.whole(place.descriptor.dims) if cell is None else cell
    shared = boxes.meet(held, boxes.whole(target.dims) if selection is None else selection)
    return [] if shared is None else _extents(place, *shared, target)


def _extents(place: Place, taken: boxes.Box, filled: boxes.Box, target: LiveTensor) -> list[Extent]:
    dims, itemsize = place.descriptor.dims, place.descriptor.data_type.itemsize
    source_span, target_span = boxes.span(dims, taken), boxes.span(target.dims, filled)
    if len(source_span) == len(target_span) == prod(boxes.shape(taken)):
        start, count = source_span.start * itemsize, len(source_span) * itemsize
        return [(place.start + start, count, target, target_span.start * itemsize)]
    picker = _Picker(dims, taken, filled, target)
    step = CHUNK_BYTES // itemsize
    extents: list[Extent] = []
    for edge in range(source_span.start // step * step, source_span.stop, step):
        first, end = max(edge, source_span.start), min(edge + step, source_span.stop)
        if any(boxes.meet(box, taken) is not None for box in boxes.cover(dims, first, end)):
            at = first * itemsize
            extents.append((place.start + at, (end - first) * itemsize, picker, at))
    return extents


class _Picker(NamedTuple):
    """Takes a stored tensor's bytes, and passes on the elements that were asked for."""

    dims: tuple[int, ...]
    taken: boxes.Box
    filled: boxes.Box
    target: LiveTensor

    def write(self, start: int, data: memoryview) -> None:
        itemsize = self.target.data_type.itemsize
        for box, part in boxes.cover_bytes(self.dims, itemsize, start, data):
            if (shared := boxes.meet(box, self.taken)) is not None:
                block = as_block(part, boxes.shape(box), itemsize)[boxes.index(shared[0])]
                within = zip(self.filled, shared[1], strict=True)
                self.target.put(tuple(axis[at.start : at.stop] for axis, at in within), block)


def _in_grid(
    grid: Grid, places: list[Place], copies: list[OtherFiles], selection: boxes.Box | None
) -> Iterator[_Shard]:
    for box, number, copy in grid.shards(selection):
        place = places[number]
        yield box, Place(copies[number][copy - 1][0], *place[1:]) if copy else place


def _places(manifest: Manifest) -> list[Place]:
    return [
        Place(entry.location, entry.byte_offset + tensor.byte_offset, tensor)
        for entry in manifest.lists
        for tensor in entry.tensors
    ]


class _Table:
    """The `TensorTable` of one file."""

    def __init__(self, files: FileSet, replaced: Mapping[int, int]) -> None:
        self._files, self._id = files, id(files)
        self._places = _places(files.root.manifest)
        for number, place in [(n, self._places[other]) for n, other in replaced.items()]:
            self._places[number] = place
        self.descriptors = [place.descriptor for place in self._places]

    def whole(self, number: int, options: TensorOptions) -> StoredTensor:
        place = self._places[number]
        return StoredTensor(self._files, place.descriptor, place, (self._id, number), options)

    def sharded(
        self,
        dims: tuple[int, ...],
        data_type: ScalarType,
        shards: list[tuple[boxes.Box, int]] | Grid,
        options: TensorOptions,
    ) -> StoredTensor:
        whole = TensorDescriptor(dims, data_type, 0, prod(dims) * data_type.itemsize)
        if isinstance(shards, Grid):
            copies = self._files.root.manifest.copies_by_number
            find = partial(_in_grid, shards, self._places, copies)
            return StoredTensor(self._files, whole, None, (self._id, shards), options, find)
        identity = self._id, dims, data_type, *shards
        placed: list[_Shard] = [(box, self._places[n]) for box, n in shards]
        return StoredTensor(self._files, whole, None, identity, options, lambda _: placed)
