"""Storing each tensor's content once, in data files that checkpoints refer to.

A data file is an ordinary `.tsf` file whose tree maps content hashes to tensors. It is apart from
the checkpoint that first needed it, so that the checkpoint can be pruned while its data stays.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from xxhash import xxh3_128_digest

from .. import frameworks
from ..errors import CorruptFile, Error, warn
from ..format.descriptors import CHUNK_BYTES, Compress
from ..format.encoding import encode_tree
from ..format.tensors import (
    PLAIN,
    Changed,
    Contiguous,
    Digests,
    Reference,
    Source,
    Unchanged,
    bytes_of,
    in_batches,
    known_digest,
)
from ..format.tree import Dense
from ..pipeline.reader import read_windows
from ..pipeline.stored import FileSet, StoredTensor
from ..pipeline.writer import write_file
from ..runtime import core
from ..runtime.memory import Scratch
from ..runtime.threads import OrderedPool, cores, map_on_threads
from .directory import Directory
from .history import stable_location

WORTH_A_REFERENCE = 128
"""Smaller tensors go into the checkpoint's own file: a reference would be as large as they are."""
# A data file is freed whole or not at all. These are shares of the state's size: so much may be
# written again at any save to let files go, and so much that is outdated may stay in them.
_REWRITE_SHARE = 0.005
_OUTDATED_SHARE = 0.5


class DataFiles:
    """Writes one process's data files, and remembers what content those of the last save hold."""

    def __init__(self, directory: Directory, compress: Compress, incremental: bool) -> None:
        self.incremental = incremental
        self._directory = directory
        self._compress = compress
        self._known: dict[bytes, Reference] = {}
        self._unverified: set[bytes] = set()
        self._sizes: dict[str, int] = {}
        self._has_directory = False

    def learn(self, locations: Iterable[str]) -> None:
        """Take note of what an earlier process stored. It is verified when it is first reused."""
        requests = self._directory.store.requests
        for found in map_on_threads(self._contents, sorted(locations), requests):
            self._known |= found
            self._unverified |= found.keys()

    def deduplicate(
        self, sources: Sequence[Source | Reference], location: str, least: int = WORTH_A_REFERENCE
    ) -> list[Source | Reference]:
        """The sources of `least` bytes or more as references. New content goes to `location`."""
        large = {
            position: source
            for position, source in enumerate(sources)
            if not isinstance(source, Reference) and source.nbytes >= least
        }
        digests = _chunk_digests(large)
        hashes = {n: _content_hash(digests[n]) for n in large}
        moved = self._keep_reusable(set(hashes.values()), sum(s.nbytes for s in large.values()))
        new = [n for n in large if hashes[n] not in self._known]
        stored = list(sources)
        # Apart from what changes, so that it need not move again.
        for name, positions in (
            (stable_location(location), [n for n in new if hashes[n] in moved]),
            (location, [n for n in new if hashes[n] not in moved]),
        ):
            contents = {hashes[n]: _checked(large[n], digests[n]) for n in positions}
            try:
                self._known |= zip(contents, self.write(contents, name), strict=True)
            except Changed:
                # Under their positions, so that no later save takes them for that content.
                written = self.write({n: large.pop(n) for n in positions}, name)
                for n, reference in zip(positions, written, strict=True):
                    stored[n] = reference
        for n, source in large.items():
            stored[n] = replace(
                self._known[hashes[n]], dims=source.dims, data_type=source.data_type
            )
        return stored

    def write(self, sources: Mapping[Any, Source], location: str) -> list[Reference]:
        """Commit a data file whose tree maps these keys to these tensors."""
        if not sources:
            return []
        store, path = self._directory.store, self._directory.path(location)
        if not self._has_directory:
            store.make_directory(self._directory.path(location.rpartition("/")[0]))
            self._has_directory = True
        tree = {key: Dense(source, None, PLAIN) for key, source in sources.items()}
        encoded = encode_tree(tree, None, frameworks.adapt)
        written = write_file(encoded, store, path, compress=self._compress, exclusive=True)
        if self.incremental:
            self._sizes[location] = sum(source.nbytes for source in sources.values())
        return [
            Reference(source.dims, source.data_type, location, written.digest, start)
            for source, start in zip(sources.values(), written.starts, strict=True)
        ]

    def _keep_reusable(self, wanted: set[bytes], total: int) -> set[bytes]:
        """Forget all that this save will not refer to. Gives the content that is to be moved."""
        by_file: defaultdict[str, dict[bytes, Reference]] = defaultdict(dict)
        for content in wanted & self._known.keys():
            by_file[self._known[content].location][content] = self._known[content]
        sizes = {name: sum(r.nbytes for r in found.values()) for name, found in by_file.items()}
        missing = set(self._directory.missing(by_file))
        allowance, kept = _REWRITE_SHARE * total, []
        for location in sorted(by_file, key=lambda name: (sizes[name], name)):
            if location not in missing and (allowance := allowance - sizes[location]) < 0:
                kept.append(location)
        allowance, moved = _OUTDATED_SHARE * total, set[bytes]()
        self._known, self._sizes = {}, {name: self._sizes[name] for name in kept}
        reused = []
        for location in sorted(kept, key=lambda name: self._sizes[name] / sizes[name]):
            if (outdated := self._sizes[location] - sizes[location]) <= allowance:
                allowance -= outdated
                reused.append(location)
            else:
                moved |= by_file[location].keys()
        # Verifying a file takes all the memory that a read may, unless the file is small.
        are_small = all(sizes[location] <= CHUNK_BYTES for location in reused)
        requests = self._directory.store.requests if are_small else 1
        for intact in map_on_threads(lambda one: self._intact(one, by_file[one]), reused, requests):
            self._known |= intact
        self._unverified.clear()
        return moved

    def _contents(self, location: str) -> dict[bytes, Reference]:
        try:
            files = self._open(location)
        except (Error, FileNotFoundError):
            return {}  # Whatever it held is written afresh.
        with closing(files):
            self._sizes[location], found = files.root.end, {}
            for content, tensor in files.tree.items() if type(files.tree) is dict else ():
                place = tensor.place if type(tensor) is StoredTensor else None
                if place is not None and not place.location:
                    where = location, files.root.digest, place.start
                    found[content] = Reference(tensor.dims, tensor.data_type, *where)
            return found

    def _intact(self, location: str, found: dict[bytes, Reference]) -> dict[bytes, Reference]:
        doubtful = [found[content] for content in found.keys() & self._unverified]
        try:
            if doubtful:
                with closing(self._open(location)) as files:
                    read_windows(files.root.windows((r.start, r.nbytes, None, 0) for r in doubtful))
        except CorruptFile as error:
            warn(f"{error}. Its tensors are written afresh.")
            return {}
        return found

    def _open(self, location: str) -> FileSet:
        return FileSet.open(self._directory.store, self._directory.path(location))


def _checked(source: Source, digests: Digests) -> Source:
    is_own_copy = type(source) is Contiguous and source.owner is None
    return source if is_own_copy else Unchanged(source, digests)


def content_hashes(sources: Mapping[int, Source]) -> dict[int, bytes]:
    return {n: _content_hash(digests) for n, digests in _chunk_digests(sources).items()}


def _content_hash(digests: Digests) -> bytes:
    """128 bits: the hash of the hashes of a tensor's chunks, so that threads can share one."""
    return xxh3_128_digest(b"".join(digests[at].to_bytes(16) for at in sorted(digests)))


def _chunk_digests(sources: Mapping[int, Source]) -> dict[int, Digests]:
    batches = in_batches(sources.items(), CHUNK_BYTES)
    digests: dict[int, Digests] = {position: {} for position in sources}

    def hash_batch(number: int, scratch: Scratch) -> None:
        for position, source, start, count in batches[number]:
            digest = known_digest(source, start)
            if digest is None:
                digest = core.digest(bytes_of(source, start, count, scratch))
            digests[position][start] = digest

    OrderedPool(len(batches), min(cores(), 8)).run(hash_batch)
    return digests
